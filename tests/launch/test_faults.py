"""No failure hangs a job. For either backend."""

import os
import sys

import pytest

from tests.launch.jobs import by_hand, mpirun, start, start_by_hand, training, wait


def test_an_exception_ends_the_job_and_comes_with_its_rank():
    job = mpirun(training(), FAULT="raise")
    assert job.status and job.seconds_after_the_fault() < 30
    assert "rank 1 of 2 failed with ZeroDivisionError" in job.output
    assert "Traceback" in job.output


def after_fit(code, **arguments):
    """A job of two ranks that train, note the time as a fault's, and then run this code."""
    script = f"""if True:
        import sys, threading, time
        originals = sys.exit, sys.excepthook
        from tests.launch.train import build, data, tfdist
        tfdist.fit(build(), *data(), verbose=0, **{arguments})
        print(f"fault at {{time.time()}}", flush=True)
        {code}
    """
    return mpirun([sys.executable, "-c", script])


@pytest.mark.parametrize("before", ["", "threading.Thread(target=time.sleep, args=[100]).start();"])
@pytest.mark.beyond_core
def test_an_exception_outside_a_call_ends_ranks_that_are_busy(before):
    job = after_fit(f"{before}1 / 0 if tfdist.rank() else time.sleep(100)")
    assert job.status and job.seconds_after_the_fault() < 30
    assert "rank 1 of 2 failed with ZeroDivisionError" in job.output


@pytest.mark.beyond_core
def test_setup_and_fit_leave_exit_and_excepthook_alone():
    job = after_fit('sys.stdout.write(f"same: {originals == (sys.exit, sys.excepthook)}\\n")')
    assert job.status == 0 and job.output.count("same: True") == 2, job.output


@pytest.mark.beyond_core
def test_a_rank_that_exits_early_and_well_waits_for_the_chief_and_says_so():
    code = 'sys.exit(0) if tfdist.rank() else time.sleep(12); print("saved")'
    job = after_fit(code, stall_timeout=8)
    assert job.status == 0 and "saved" in job.output, job.output
    assert "rank 1 has ended its script, and waits for rank 0" in job.output


def test_sigkill_ends_a_job_that_no_launcher_watches():
    chief, worker = by_hand(training(), FAULT="kill")
    assert chief.status == 1 and "rank 1 has died" in chief.output
    assert chief.seconds_after_the_fault(worker.output) < 30


def test_a_rank_that_skips_the_call_is_named():
    job = mpirun(training(), FAULT="leave")
    assert job.status and "rank 1 has ended its script" in job.output


@pytest.mark.beyond_core
def test_a_rank_that_exits_with_a_failure_after_the_last_call_fails_the_job():
    job = mpirun(training(), FAULT="exit")
    assert job.status and job.seconds_after_the_fault() < 30
    assert "No room for the model." in job.output


@pytest.mark.beyond_core
def test_a_rank_that_exits_with_a_failure_inside_a_call_ends_the_job():
    job = mpirun(training(), FAULT="quit")
    assert job.status and job.seconds_after_the_fault() < 30
    assert "rank 1 has failed" in job.output and "SystemExit: 3" in job.output


@pytest.mark.beyond_core
def test_a_slow_rank_is_named_and_the_job_goes_on():
    job = mpirun(training(stall_timeout=2), FAULT="nap")
    assert job.status == 0 and len(job.results) == 2
    assert "rank 1 has stalled the job for" in job.output and "in a callback" in job.output


@pytest.mark.beyond_core
def test_a_frozen_rank_is_named_and_the_job_ends():
    chief, worker = start_by_hand(training(stall_timeout=3), FAULT="freeze")
    try:
        ended = wait(chief)
    finally:
        worker.kill()
        worker.communicate()
    assert ended.status == 1 and "rank 1 has stalled the job" in ended.output


def test_sigterm_on_one_rank_saves_the_run_and_one_process_finishes_it(tmp_path):
    command = training(checkpoint_dir=str(tmp_path), checkpoint_every=1000)
    job = mpirun(command, FAULT="term")
    assert job.status == 143 and "SIGTERM has ended training after epoch 2 of 3" in job.output
    rest = wait(start(command))
    assert rest.results == ["single 1 True"] and "Epoch 2/3" not in rest.output


if os.environ.get("KERAS_BACKEND") != "jax":

    def test_a_rank_that_is_stuck_inside_a_step_is_named():
        script = """if True:
            import time
            from tests.launch.train import *
            import tensorflow as tf
            calls = []
            def slow(x):
                calls.append(x)
                time.sleep(6 * (tfdist.rank() == 1 and len(calls) == 3))
                return x
            def layer(x):
                return tf.ensure_shape(tf.numpy_function(slow, [x], x.dtype), x.shape)
            model = keras.Sequential([keras.layers.Lambda(layer), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            tfdist.fit(model, *data(), batch_size=4, stall_timeout=3)
        """
        job = mpirun([sys.executable, "-c", script])
        assert job.status == 0 and "rank 1 has stalled the job" in job.output
        assert "it is inside a step" in job.output
