"""Running cases and scenarios in worker processes, so that no kernel can end the run.

`runner` has the loop. Each kind of job has a `*_runner` for the parent process, and a `*_worker`
for the workers. `--against` has a loop of its own, in `against_runner`.
"""
