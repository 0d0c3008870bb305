"""The rules by which files and options become a network.

A stored network is built again from its upload whenever the engine changes, and its users' indexes hold its
answers. So a change to what an upload means starts a new edition, and each network is built by its own for good.
Such a build is never refused for a later rule. `Description.outdated` says where today's would differ.
"""

FIRST_EDITION = 1
"""Release 0.1."""
EDITION = 2
"""What new networks get."""
