-- What format 2 adds to format 1. No row is rewritten, so a large ledger migrates at once, and a
-- kernel of the older version that has the file open can go on writing to it.
ALTER TABLE usage ADD COLUMN notebook TEXT;
ALTER TABLE usage ADD COLUMN job TEXT;
ALTER TABLE usage ADD COLUMN prompt_version TEXT;
ALTER TABLE usage ADD COLUMN outcome TEXT;
ALTER TABLE usage ADD COLUMN request TEXT;
ALTER TABLE usage ADD COLUMN rates TEXT;

-- A batch is written here before it is sent, so `id`, which is the provider's, may be missing.
CREATE TABLE batches (
    token TEXT PRIMARY KEY, job TEXT NOT NULL, name TEXT NOT NULL, model TEXT NOT NULL,
    url TEXT NOT NULL, api TEXT NOT NULL, size INTEGER NOT NULL, sent_at REAL NOT NULL,
    newest_before REAL NOT NULL, file TEXT, id TEXT
) WITHOUT ROWID;

-- A request stays here until its reply is booked and stored. No prompt or reply is in it.
CREATE TABLE batch_requests (
    token TEXT NOT NULL, key TEXT NOT NULL, salt TEXT NOT NULL, bound INTEGER,
    held_nano_usd INTEGER NOT NULL, held_tokens INTEGER NOT NULL, origin TEXT NOT NULL,
    is_booked INTEGER NOT NULL,
    PRIMARY KEY (token, key)
) WITHOUT ROWID;
CREATE INDEX batch_requests_by_key ON batch_requests (key);
