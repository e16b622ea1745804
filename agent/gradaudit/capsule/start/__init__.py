"""What the user's own script needs in order to take the faulty step as its first.

One rule decides what it is given. Whatever differed from the job's first step is the state of
training, and is given. Whatever was the same is the script's own making, so an edit of it counts.
"""
