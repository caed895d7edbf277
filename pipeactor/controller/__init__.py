"""The caller's side: it drives the protocol, admits requests and recovers from losses."""
