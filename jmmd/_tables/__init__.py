"""From files and data frames to arrays.

A *word* is a cell's text after `fold`, which takes out case and spacing, and a column's *key* is
its folded name. A column of lists or records has a *part* for each item. An *ending* is what a part
or a feature adds to its column's name, such as "[0]", " is missing" or "=male".
"""

from jmmd._tables.encode import EncodedTables as EncodedTables  # pickles name this path
