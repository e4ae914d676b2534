"""Programs that know nothing of `ifrt record`. As a script, it runs each and prints what it did.

Each has a process of its own, forked before JAX has started, and ends as any interpreter does.
"""

import concurrent.futures
import ctypes
import json
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

CASES = {}
PATIENCE = 60
FORK = multiprocessing.get_context("fork")


def case(status=0, records=1, unclosed=0):
    """What it ends with, and what its ledgers hold. None is for a count that timing decides."""

    def add(function):
        CASES[function.__name__] = function, (status, records, unclosed)

    return add


double = jax.jit(lambda x: x * 2)


def work(number=1):
    return np.asarray(double(np.float32([number]))).tolist()


def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE)
        function()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@case(status=1)
def an_exception():
    work()
    raise ValueError("planted")


@case(status=3)
def an_exit_without_handlers():
    work(), os._exit(3)


@case(status=-signal.SIGABRT)
def an_abort():
    work(), os.abort()


@case(status=5)
def another_program():
    work(), os.execlp("sh", "sh", "-c", "echo became; exit 5")


@case(status=-signal.SIGTERM)
def a_signal_to_itself():
    work(), os.kill(os.getpid(), signal.SIGTERM), print("survived")


@case(status=-signal.SIGHUP)
def a_signal_to_its_group():
    os.setpgrp(), work(), os.killpg(0, signal.SIGHUP), print("survived")


@case(status=-signal.SIGTERM, records=2)
def a_handler_that_raises_the_signal_again():
    def drain(number, _):
        print(work(2))
        signal.signal(number, before), signal.raise_signal(number)

    work()
    before = signal.signal(signal.SIGTERM, drain)
    os.kill(os.getpid(), signal.SIGTERM), print("survived")


@case(status=-signal.SIGTERM, records=None, unclosed=1)
def sigterm_in_a_native_call_that_holds_the_gil():
    work()
    ctypes.PyDLL(None).system(f"kill {os.getpid()}; exec sleep 2 >/dev/null 2>&1".encode())
    print("survived")


@case()
def what_it_can_see_of_its_process():
    work()
    print([signal.getsignal(number) for number in (1, 2, 13, 14, 15)], signal.set_wakeup_fd(-1))
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []), sys.path[1:], os.environ.get("PYTHONPATH"))
    print([thread.name for thread in threading.enumerate()], os.kill)
    print(pickle.loads(pickle.dumps(os._exit)) is os._exit, os.execve in os.supports_fd)
    print(repr(double).partition(" at ")[0], isinstance(double, type(jnp.tanh)))
    for arguments in ((), (os.getpid(), "15"), (os.getpid(), 0), (os.getpid(), 999)):
        try:
            print(os.kill(*arguments))
        except (OSError, TypeError) as error:
            print(repr(error))


@case()
def it_ends_a_forked_child():
    work()
    (child := FORK.Process(target=time.sleep, args=(PATIENCE,))).start()
    child.terminate(), child.join(), print(child.exitcode)


@case(records=6, unclosed=None)
def a_pool_that_kills_its_workers():
    with FORK.Pool(2) as pool:
        print(pool.map(work, range(6)))


@case(records=7, unclosed=None)
def a_pool_after_a_warm_up():
    work()
    with FORK.Pool(2) as pool:
        print(pool.map_async(work, range(6)).get(PATIENCE))


@case(records=3, unclosed=None)
def a_spawned_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(work, range(3)))


@case(records=4)
def an_executor():
    work()
    with concurrent.futures.ProcessPoolExecutor(2, FORK) as pool:
        print(list(pool.map(work, range(3), timeout=PATIENCE)))


@case(records=3)
def an_executor_inside_a_request():
    import ifrt_py as ifrt

    with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool, ifrt.request("req-42"):
        print(list(pool.map(work, range(3), timeout=PATIENCE)))


@case(records=None)
def each_way_to_call_jax_after_two_forks():
    x = np.ones(3, np.float32)
    ahead, slope = double.lower(x).compile(), jax.grad(lambda x: (double(x) ** 2).sum())
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 99, lambda _, v: v + 1, x))

    def calls():
        print(*(np.asarray(f(x)) for f in (double, ahead, slope, loop, jnp.tanh, jax.vmap(double))))

    calls(), print(in_child(lambda: (calls(), print(in_child(calls)))))


@case(records=2)
def it_makes_its_first_client_in_a_worker():
    import ifrt_py as ifrt

    work(), print(in_child(lambda: print(work(), ifrt.get_client("cpu").name)))


@case(records=3)
def it_instruments_jax_for_a_client_of_its_own():
    import ifrt_profiling
    import ifrt_py as ifrt
    import ifrt_xla

    work()
    with ifrt_xla.instrument(client := ifrt.get_client()), ifrt_profiling.Ledger(client) as ledger:
        work()
    print(work(), len(ledger.records()))


@case(records=2)
def it_closes_all_descriptors_and_opens_its_own():
    work(), os.closerange(3, 256)
    files = [Path(f"own{number}").open("w+") for number in range(8)]  # noqa: SIM115
    work(), sys.exit(print([file.read() for file in files]))


def main():
    """Returns only in a child, with its case."""
    results = {}
    for name in sys.argv[1:] or CASES:
        Path(name).mkdir()
        if (child := os.fork()) == 0:
            os.chdir(name)
            os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
            sys.stdout.reconfigure(line_buffering=True)
            return CASES[name][0]
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        results[name] = status, Path(name, "output").read_text()
        for ledger in Path().glob("ledger*"):
            ledger.rename(name / ledger)
    print(json.dumps(results))
    sys.exit()


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")  # JAX's and Python's, about forks
    main()()
