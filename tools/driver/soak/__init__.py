"""`./dev soak`: the program under stress, on the loopback interface."""
