import multiprocessing


def passes_in_a_child(check, seconds=60):
    """Whether `check` returns in a forked child, in time and with no exception."""
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode == 0
