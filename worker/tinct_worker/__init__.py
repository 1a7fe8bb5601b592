"""The worker, which takes jobs from the queue and supervises an engine process for each. It never imports torch.

`worker.py` is the main process. It keeps one RQ worker (`slot.py`) for each device, and RQ forks a supervisor
(`supervisor.py`) for each job, whose engine is a fork of the warm one (`warm_engine.py`). Every worker also helps to
place the waiting jobs (`dispatch.py`).
"""
