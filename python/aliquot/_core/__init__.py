"""What all the rest builds on: options, the job, and a model's tie to its engine."""
