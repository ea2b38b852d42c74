"""The encoding of operations, and the division of a tape into segments."""

from des.tape.tape import NO_SLOT, OPERATION_DTYPE, LocalStepSequence, Opcode, Tape


def test_recorded_operation_decodes_with_operation_dtype():
    tape = Tape(is_recording=True)
    tape.record_divide_by_sqrt(dst=3, x=5, a=0.5, y=7, b=-1.5, c=2.5)
    (operation,) = tape.take_segment().operations.tolist()
    assert dict(zip(OPERATION_DTYPE.names, operation, strict=True)) == {
        "opcode": Opcode.DIVIDE_BY_SQRT,
        "dst": 3,
        "x": 5,
        "y": 7,
        "z": NO_SLOT,
        "sequence_id": 0,
        "a": 0.5,
        "b": -1.5,
        "c": 2.5,
    }


def test_step_sequence_positions_are_relative_to_their_segment():
    tape = Tape(is_recording=True)
    ready_position = tape.position
    tape.allocate_zeros()
    tape.take_segment()
    tape.allocate_zeros()
    start_position = tape.position
    tape.allocate_zeros()
    tape.end_step_sequence(ready_position, start_position)
    assert tape.take_segment().step_sequences == [LocalStepSequence(-1, 1, 2)]
