"""What `aliquot run` puts in each rank, so that a script written for DeepSpeed needs no edit.

`site/sitecustomize.py` answers for the `deepspeed` package, and the libraries drive that as they
would DeepSpeed's. The other modules, one for each library, mend the few places where a library's
path for DeepSpeed would not do.
"""
