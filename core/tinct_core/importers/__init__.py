"""Other trainers' settings as a job that means the same. `convert.import_job` is the way in."""
