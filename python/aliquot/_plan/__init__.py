"""`aliquot.plan`: predicts memory and time without running a job."""
