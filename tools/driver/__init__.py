"""What ./dev runs. It needs nothing but the standard library of Python 3.10."""
