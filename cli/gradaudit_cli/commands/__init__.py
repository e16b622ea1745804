"""The flags and help of each command. What a command needs is imported when it runs."""
