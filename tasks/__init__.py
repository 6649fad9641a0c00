"""One module per stage: references in, a call into crl_core, a record out."""
