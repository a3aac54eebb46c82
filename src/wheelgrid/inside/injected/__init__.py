"""What is loaded into the user's own Python during a suite, as the package `wheelgrid_injected`.

It observes, and the job judges. A test may replace the environment, the clock, `open` or the working folder at any
time, so this code takes what it needs when Python starts, and never raises into the user's code. It also runs at every
start of Python, so it imports only what Python has loaded by then.
"""
