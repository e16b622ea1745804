"""Running a recorded step again without leaving a trace. It knows no kind of incident."""
