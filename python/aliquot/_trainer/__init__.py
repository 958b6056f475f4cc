"""The parts of the adapter to Transformers' `Trainer`."""
