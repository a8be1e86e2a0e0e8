"""`map_agent(agree=…)`: a job that pays its agent only for the rows that the student needs."""
