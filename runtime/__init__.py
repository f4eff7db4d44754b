"""Running a program: kernels, collectives and the ranks of a job."""
