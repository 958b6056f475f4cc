"""`prepare`, the calls on a prepared model, and what the adapters share."""
