"""Moves chunks between daemons: by push, by loan, or through the controller."""
