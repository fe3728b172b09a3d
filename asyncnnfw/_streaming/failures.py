"""Labels an error with the stage and the item that it belongs to."""

import copy


def labelled(error: BaseException, note: str, carried: object, returned: bool) -> BaseException:
    """Returns the error with its note and its `carried`, or a copy if it is another item's.

    One exception reaches several items when, say, they all await one future.
    """
    state = vars(error)  # An exception's class may refuse to set attributes.
    notes = list(state.get("__notes__", ()))
    if "carried" in state:
        error = _twin(error)
        state = vars(error)
        # One that was raised may have come from a pipeline within this one, and keeps its note.
        notes = [each for each in notes if each is not state.get("_returned_with")]
    state["__notes__"] = [*notes, note]
    if returned:
        state["_returned_with"] = note
    if returned or carried is not None or "carried" in state:
        state["carried"] = carried
    return error


def _twin(error: BaseException) -> BaseException:
    try:
        twin = copy.copy(error)
    except Exception:  # Its constructor does not take its `args`.
        twin = type(error).__new__(type(error), *error.args)
    vars(twin).update(vars(error))
    for name in "args", "__cause__", "__context__", "__suppress_context__", "__traceback__":
        object.__setattr__(twin, name, getattr(error, name))
    return twin
