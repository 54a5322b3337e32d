"""The ways to sum a kernel over pairs of rows. `choose.bind` picks one."""
