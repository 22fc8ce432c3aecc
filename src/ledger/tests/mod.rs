mod counting;
mod job;
mod verdicts;
