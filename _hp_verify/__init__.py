"""The entry points of ``hp-verify`` and of the pytest plugin. Internal.

Upstream's distribution has our import name, and may overwrite or hide our package. What explains that to the user
cannot live inside it.
"""
