"""The release of DeepSpeed whose defaults Aliquot follows, for programs that compare it."""

VERSION = "0.20.3"
