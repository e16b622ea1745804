"""A rank among its peers: its identity, barriers and collectives."""
