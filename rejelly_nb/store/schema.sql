CREATE TABLE IF NOT EXISTS usage (
    time REAL, run_id TEXT, root_id TEXT, cell INTEGER, agent TEXT, path TEXT,
    generation INTEGER, turn INTEGER, type TEXT, provider TEXT, model TEXT, tool TEXT,
    prompt_tokens INTEGER, completion_tokens INTEGER, cache_read_tokens INTEGER,
    cache_write_tokens INTEGER, reasoning_tokens INTEGER, quantity REAL, unit TEXT,
    details TEXT, costs TEXT, saved_nano_usd INTEGER, estimated INTEGER, reused INTEGER,
    status TEXT, duration_s REAL, ttft_s REAL, attributes TEXT
);

-- `entry` is JSON, or the bytes of an embedding.
-- `job` is empty, except for the tool results that last only while their job is open.
CREATE TABLE IF NOT EXISTS replies (
    salt TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL, entry TEXT NOT NULL,
    PRIMARY KEY (salt, key, job)
);
CREATE INDEX IF NOT EXISTS replies_by_job ON replies (job) WHERE job != '';

-- One row for each time that a job which is still open was run.
CREATE TABLE IF NOT EXISTS jobs (
    job TEXT NOT NULL, attempt TEXT NOT NULL,
    spent_nano_usd INTEGER NOT NULL, held_nano_usd INTEGER NOT NULL,
    PRIMARY KEY (job, attempt)
) WITHOUT ROWID;

-- `position` is the size of all traces up to this one, so the oldest go by one comparison.
CREATE TABLE IF NOT EXISTS runs (
    position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, is_row INTEGER NOT NULL,
    events BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS outermost_runs ON runs (position) WHERE NOT is_row;
