-- The database of a workspace. A column that is marked JSON is decoded by workspace.py.
-- Paths inside the workspace are relative to it, so that it can be moved.

-- What is open, as the ids `sheet`, `model` and `review`. `version` counts the changes, so that a tab can see them.
CREATE TABLE settings (name TEXT PRIMARY KEY, value INTEGER);
INSERT INTO settings VALUES ('sheet', NULL), ('model', NULL), ('review', NULL), ('version', 0);

CREATE TABLE sheets (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    file TEXT NOT NULL,            -- The workspace's own copy, which never changes.
    media TEXT,                    -- The folder that it was copied from, if its pictures and sounds are still there.
    digest TEXT NOT NULL,
    reading TEXT NOT NULL,         -- JSON: the reading settings.
    columns TEXT NOT NULL,         -- JSON
    likely_target TEXT NOT NULL,
    length INTEGER NOT NULL,
    notes TEXT NOT NULL            -- JSON
);
CREATE TABLE sheet_rows (sheet INTEGER NOT NULL, number INTEGER NOT NULL, cells TEXT NOT NULL, UNIQUE (sheet, number));
CREATE TABLE media (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, file TEXT NOT NULL UNIQUE);

CREATE TABLE models (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    folder TEXT NOT NULL,
    sheet INTEGER,                 -- The sheet that its first training read, if that was in this workspace.
    parent INTEGER,                -- The model that it was trained on from.
    offered INTEGER NOT NULL DEFAULT 0,  -- Whether the user has yet to choose between it and its parent.
    about TEXT NOT NULL            -- JSON
);

-- A sheet with the columns to write. Another model for the same columns goes on with the same review.
CREATE TABLE reviews (
    id INTEGER PRIMARY KEY,
    sheet INTEGER NOT NULL,
    targets TEXT NOT NULL,         -- JSON: their names.
    shape TEXT NOT NULL,           -- JSON: how the model reads the sheet, and how a text goes back into it.
    rules TEXT NOT NULL DEFAULT '{}',  -- JSON, by target.
    UNIQUE (sheet, targets)
);

CREATE TABLE rows (
    id INTEGER PRIMARY KEY,
    review INTEGER NOT NULL,
    number INTEGER NOT NULL,       -- In the sheet, from 1.
    revision INTEGER NOT NULL DEFAULT 0,  -- It rises when the texts or the approval change.
    action INTEGER,                -- The last one that changed the row.
    approved INTEGER NOT NULL DEFAULT 0,
    edited INTEGER NOT NULL DEFAULT 0,    -- Whether the user typed or chose the texts.
    rejected INTEGER NOT NULL DEFAULT 0,  -- Whether the user found them wrong in the random sample.
    wanted TEXT,                   -- What the worker is to do: again, candidates or write.
    stale INTEGER NOT NULL DEFAULT 0,     -- What is to be checked again: 1 is the rules, and 2 is everything.
    filled INTEGER NOT NULL,       -- Whether the sheet itself has every target.
    model INTEGER,                 -- The one that wrote `written`.
    passed INTEGER NOT NULL DEFAULT 0,    -- Whether `written` passed.
    kinds TEXT NOT NULL DEFAULT '',       -- Those of the problems, between spaces.
    -- The order in which rows are shown. rows.py has the names.
    state INTEGER GENERATED ALWAYS AS (CASE
        WHEN approved THEN 5
        WHEN wanted IN ('again', 'write') THEN 3
        WHEN stale THEN 1
        WHEN kinds != '' OR rejected THEN 0
        WHEN texts IS NOT NULL THEN 2
        WHEN filled THEN 6
        ELSE 4 END) STORED,
    search_texts TEXT NOT NULL,
    search_cells TEXT NOT NULL,
    texts TEXT,                    -- JSON, by target.
    problems TEXT NOT NULL DEFAULT '[]',  -- JSON
    written TEXT,                  -- JSON: the texts as the model wrote them.
    candidates TEXT,               -- JSON
    original TEXT NOT NULL,        -- JSON: the texts that the sheet has.
    cells TEXT NOT NULL,           -- JSON: the inputs, as they are shown.
    UNIQUE (review, number)
);
CREATE INDEX rows_in_order ON rows (review, state, number);
CREATE INDEX rows_wanted ON rows (review, wanted, number) WHERE wanted IS NOT NULL;
CREATE INDEX rows_stale ON rows (review, stale) WHERE stale > 0;
CREATE INDEX rows_approved ON rows (review, edited) WHERE approved = 1;
CREATE INDEX rows_passed ON rows (review, model) WHERE passed = 1;

-- What a tab did, and what each row held before, so that it can be undone.
CREATE TABLE actions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    review INTEGER NOT NULL,
    tab TEXT NOT NULL,
    label TEXT NOT NULL,
    rules TEXT NOT NULL            -- JSON: the review's rules at the time.
);
CREATE INDEX actions_of_tab ON actions (review, tab);
CREATE TABLE changes (
    by_action INTEGER NOT NULL, row INTEGER NOT NULL,
    action, approved, edited, rejected, stale, model, passed, kinds, search_texts, texts, problems, written,
    PRIMARY KEY (by_action, row)
);

-- The passed texts that were drawn at random, and whether the user found each right.
CREATE TABLE samples (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    review INTEGER NOT NULL, model INTEGER NOT NULL, row INTEGER NOT NULL,
    texts TEXT NOT NULL,           -- JSON
    is_right INTEGER,
    action INTEGER
);

CREATE TABLE learned (model INTEGER NOT NULL, row INTEGER NOT NULL, PRIMARY KEY (model, row));
CREATE TABLE comparisons (
    model INTEGER NOT NULL, row INTEGER NOT NULL,
    old TEXT, new TEXT,            -- JSON: the texts and problems of the model's parent, and its own.
    PRIMARY KEY (model, row)
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,            -- inspect, prepare or rules for the worker, and train or learn.
    status TEXT NOT NULL DEFAULT 'waiting',  -- Then running, and at last done, stopped or failed.
    request TEXT NOT NULL,         -- JSON
    progress TEXT NOT NULL DEFAULT '{}',     -- JSON
    result TEXT,                   -- JSON
    error TEXT
);
