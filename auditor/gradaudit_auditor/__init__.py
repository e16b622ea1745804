"""The auditor: it turns the findings of ranks into incidents, and serves them."""
