"""The path by which pickles of formats 1 and 2 name `Engine`."""

from jmmd._devices import Engine as Engine
