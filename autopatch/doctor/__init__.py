"""`autopatch doctor`."""
