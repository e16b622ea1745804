"""How the agent sits in a process: the calls that it hears, who it is, and its deadlines."""
