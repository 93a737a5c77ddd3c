"""JSON values as the scheduler needs them: compared, frozen, patched and checked."""
