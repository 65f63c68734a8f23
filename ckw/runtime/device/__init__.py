"""Drivers, devices and contexts: finding one that works, building for it, and its memory."""
