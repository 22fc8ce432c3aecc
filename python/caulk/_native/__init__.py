"""Every call into libcaulk.so."""
