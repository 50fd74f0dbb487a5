"""Inject KeyboardInterrupt at each step of an update, to test that the update is atomic."""

import sys
from pathlib import Path

import nearkin

_SOURCE_DIRECTORY = str(Path(nearkin.__file__).parent)


def _run_with_interrupt(update, model, interrupt_step):
    """Run `update(model)` and return its step count. A step is a call or return in nearkin."""
    step_count = 0

    def count_step(frame, event, argument):
        nonlocal step_count
        code = frame.f_code
        # An exception cannot propagate from a generator that is being finalized.
        is_generator = code.co_flags & 0x20
        is_step = event in ("call", "return") and not is_generator
        if is_step and code.co_filename.startswith(_SOURCE_DIRECTORY):
            step_count += 1
            if step_count == interrupt_step:
                raise KeyboardInterrupt

    sys.setprofile(count_step)
    try:
        update(model)
    except KeyboardInterrupt:
        if step_count != interrupt_step:
            raise
    finally:
        sys.setprofile(None)
    return step_count


def assert_update_is_atomic(create_model, update, observe, max_steps=150):
    """Assert that an interrupt anywhere in `update(model)` leaves the old state or the new one.

    `create_model()` returns a fresh model, and `observe(model)` a value that `==` compares. A model
    left in the old state must still reach the new one. Of a longer update, `max_steps` evenly
    spaced steps and the last 20 are tried.
    """
    old_state = observe(create_model())
    update(updated_model := create_model())
    new_state = observe(updated_model)
    assert old_state != new_state
    step_count = _run_with_interrupt(update, create_model(), None)
    stride = max(1, step_count // max_steps)
    steps = {*range(1, step_count + 1, stride), *range(max(1, step_count - 20), step_count + 1)}
    for step in sorted(steps):
        _run_with_interrupt(update, model := create_model(), step)
        if observe(model) == old_state:
            update(model)
        assert observe(model) == new_state, f"interrupted at step {step} of {step_count}"
