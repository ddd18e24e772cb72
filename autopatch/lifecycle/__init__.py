"""Turns the patches on and off, and tells what they did."""
