-- The database of a workspace. A column that is marked JSON is decoded by workspace.py.
-- Paths inside the workspace are relative to it, so that it can be moved.
-- No id is ever used again, since a tab may still show what had it.

-- What is open, as the ids `sheet`, `model` and `review`. `version` counts the changes, so that a tab can see them.
-- By `token`, a browser tells this workspace from an earlier one in the same folder.
CREATE TABLE settings (name TEXT PRIMARY KEY, value INTEGER);
INSERT INTO settings VALUES ('sheet', NULL), ('model', NULL), ('review', NULL), ('version', 0);
INSERT INTO settings VALUES ('token', random() % 1000000000000);

-- A teacher or a judge behind an API. It gets nothing until the user has confirmed it in this run of the app.
CREATE TABLE services (role TEXT PRIMARY KEY, model TEXT NOT NULL, url TEXT NOT NULL);

CREATE TABLE sheets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    file TEXT NOT NULL,            -- The workspace's own copy, in which cells are corrected.
    media TEXT,                    -- The folder that it was copied from, if its pictures and sounds are still there.
    digest TEXT NOT NULL,          -- Of the file as it came.
    reading TEXT NOT NULL,         -- JSON: the reading settings.
    columns TEXT NOT NULL,         -- JSON
    likely_target TEXT NOT NULL,
    length INTEGER NOT NULL,
    notes TEXT NOT NULL            -- JSON
);
CREATE TABLE sheet_rows (sheet INTEGER NOT NULL, number INTEGER NOT NULL, cells TEXT NOT NULL, UNIQUE (sheet, number));
CREATE TABLE media (id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, file TEXT NOT NULL UNIQUE);

CREATE TABLE models (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    folder TEXT NOT NULL,          -- It is empty once the model is removed.
    sheet INTEGER,                 -- The sheet that it was first made from, if that was in this workspace.
    parent INTEGER,                -- The model that it was trained on from.
    rival INTEGER,                 -- The model that it is compared with, until the user has chosen between them.
    about TEXT NOT NULL            -- JSON
);

-- A sheet with the columns to write. Another model for the same columns goes on with the same review.
CREATE TABLE reviews (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sheet INTEGER NOT NULL,
    targets TEXT NOT NULL,         -- JSON: their names.
    shape TEXT NOT NULL,           -- JSON: how the model reads the sheet, and how a text goes back into it.
    rules TEXT NOT NULL DEFAULT '{}',  -- JSON, by target.
    digest TEXT NOT NULL DEFAULT '',   -- Of the sheet's file when the rows were read from it.
    newer INTEGER,                 -- The review of a newer copy of the sheet, which took over this one's texts.
    notes TEXT NOT NULL DEFAULT '[]',  -- JSON
    judge TEXT NOT NULL DEFAULT '',    -- The API that gave the scores, if one did.
    risk REAL NOT NULL DEFAULT 0.05,
    sample INTEGER NOT NULL DEFAULT 0,     -- The number of the current random sample.
    trust TEXT,                    -- JSON: what that sample shows, unless none is under way.
    UNIQUE (sheet, targets)
);

CREATE TABLE rows (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    review INTEGER NOT NULL,
    number INTEGER NOT NULL,       -- In the sheet, from 1.
    revision INTEGER NOT NULL DEFAULT 0,  -- It rises when the texts, the cells or the approval change.
    action INTEGER,                -- The last one that changed the row.
    approved INTEGER NOT NULL DEFAULT 0,
    edited INTEGER NOT NULL DEFAULT 0,    -- Whether the user typed or chose the texts.
    rejected INTEGER NOT NULL DEFAULT 0,  -- Whether the user marked them as wrong.
    wanted TEXT,                   -- What the worker is to do: again, candidates, try or write.
    stale INTEGER NOT NULL DEFAULT 0,     -- What is to be checked again: 1 is the rules, and 2 is everything.
    filled INTEGER NOT NULL,       -- Whether the sheet itself has every target.
    tried INTEGER NOT NULL DEFAULT 0,     -- Whether it is one of those on which an instruction is tried.
    model INTEGER,                 -- The one that wrote `written`.
    score REAL NOT NULL DEFAULT 0,
    sampled INTEGER NOT NULL DEFAULT 0,   -- Whether the texts are among those that the random sample is drawn from.
    threshold REAL,                -- The one that the sample has certified for those.
    kinds TEXT NOT NULL DEFAULT '',       -- Those of the problems, between spaces.
    was TEXT,                      -- JSON: the earlier cells that differ, until the user has seen to the texts.
    -- Rows are shown in the order of `state` and `rank`. rows.py has the names of the states.
    state INTEGER GENERATED ALWAYS AS (CASE
        WHEN approved THEN 7
        WHEN wanted IN ('again', 'try', 'write') THEN 5
        WHEN texts IS NULL AND filled THEN iif(kinds = '', 8, 2)
        WHEN texts IS NULL THEN iif(kinds = '', 6, 0)
        WHEN stale THEN 3
        WHEN rejected OR was NOT NULL THEN 1
        WHEN sampled AND threshold NOT NULL THEN iif(score < threshold, 1, 4)
        ELSE iif(kinds = '', 4, 1) END) STORED,
    rank REAL GENERATED ALWAYS AS (iif(state IN (1, 4) AND NOT rejected AND was IS NULL, score, 0)) STORED,
    search_texts TEXT NOT NULL,
    search_cells TEXT NOT NULL,
    texts TEXT,                    -- JSON, by target.
    problems TEXT NOT NULL DEFAULT '[]',  -- JSON
    written TEXT,                  -- JSON: the texts as the model wrote them.
    rejections TEXT NOT NULL DEFAULT '[]',    -- JSON: all the texts that were marked as wrong.
    sentence TEXT,                 -- JSON: the one that the candidates replace, unless they are whole texts.
    candidates TEXT,               -- JSON
    original TEXT NOT NULL,        -- JSON: the texts that the sheet has.
    cells TEXT NOT NULL,           -- JSON: the inputs, as they are shown.
    UNIQUE (review, number)
);
CREATE INDEX rows_in_order ON rows (review, state, rank, number);
CREATE INDEX rows_wanted ON rows (review, wanted, number) WHERE wanted IS NOT NULL;
CREATE INDEX rows_stale ON rows (review, stale) WHERE stale > 0;
CREATE INDEX rows_approved ON rows (review, edited, action) WHERE approved = 1;
CREATE INDEX rows_known ON rows (review) WHERE filled = 1 OR approved = 1;
CREATE INDEX rows_breaking ON rows (review, number) WHERE approved = 1 AND instr(kinds, ' rule ');
CREATE INDEX rows_sampled ON rows (review, state, rank) WHERE sampled = 1;
CREATE INDEX rows_tried ON rows (review, number) WHERE tried = 1;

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
    action, approved, edited, rejected, stale, model, score DEFAULT 0, sampled DEFAULT 0, kinds, was,
    search_texts, texts, problems, written, rejections DEFAULT '[]',
    PRIMARY KEY (by_action, row)
);

-- The texts that were drawn at random, in order, and whether the user found each right.
CREATE TABLE samples (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    review INTEGER NOT NULL, sample INTEGER NOT NULL DEFAULT 0, row INTEGER NOT NULL,
    texts TEXT NOT NULL,           -- JSON
    score REAL,
    is_right INTEGER,
    action INTEGER
);

CREATE TABLE learned (model INTEGER NOT NULL, row INTEGER NOT NULL, PRIMARY KEY (model, row));
CREATE TABLE comparisons (
    model INTEGER NOT NULL, row INTEGER NOT NULL,
    old TEXT, new TEXT,            -- JSON: the texts and verdicts of the model's rival, and its own.
    PRIMARY KEY (model, row)
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,            -- inspect, instruct, prepare or rules for the worker, and train or learn.
    status TEXT NOT NULL DEFAULT 'waiting',  -- Then running, and at last done, stopped or failed.
    request TEXT NOT NULL,         -- JSON
    progress TEXT NOT NULL DEFAULT '{}',     -- JSON
    result TEXT,                   -- JSON
    error TEXT
);
