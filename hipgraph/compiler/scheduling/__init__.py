"""Chooses how a stage's loops map onto a device, from the stage's accesses and the device's traits."""
