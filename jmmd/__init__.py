from jmmd._api import *
