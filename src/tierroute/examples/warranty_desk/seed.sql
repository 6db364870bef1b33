-- The desk's tables and its made-up customers. Ages are counted from TODAY in database.py, 15 June 2026.

CREATE TABLE IF NOT EXISTS orders (
    order_id     TEXT PRIMARY KEY,
    email        TEXT NOT NULL COLLATE NOCASE,
    product      TEXT NOT NULL,
    price_cents  INTEGER NOT NULL,
    purchased_on TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS claims (
    number    INTEGER PRIMARY KEY,
    order_id  TEXT NOT NULL REFERENCES orders,
    queue     TEXT NOT NULL,
    defect    TEXT NOT NULL,
    opened_on TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS refunds (
    number       INTEGER PRIMARY KEY,
    order_id     TEXT NOT NULL REFERENCES orders,
    amount_cents INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS hand_offs (
    number  INTEGER PRIMARY KEY,
    reason  TEXT NOT NULL,
    message TEXT NOT NULL,
    facts   TEXT NOT NULL
);

INSERT OR IGNORE INTO orders VALUES
    -- Under warranty.
    ('AO-16944', 'ben.adler@example.com',       'Wren Buds',             7900, '2025-10-01'),
    ('AO-18051', 'aisha.bello@example.com',     'Wren Buds',             7900, '2026-01-05'), -- one earlier claim
    ('AO-18422', 'maya.chen@example.com',       'Heron ANC',            24900, '2026-01-20'),
    ('AO-19610', 'carlos.mendez@example.com',   'Heron ANC',            24900, '2026-03-23'),
    ('AO-19822', 'elena.rossi@example.com',     'Finch On-Ear',         12900, '2026-04-08'),
    ('AO-20117', 'tom.okafor@example.com',      'Finch On-Ear',         12900, '2025-11-03'),
    -- Nearly new.
    ('AO-20560', 'priya.nair@example.com',      'Wren Buds',             7900, '2026-06-02'),
    ('AO-20602', 'jo.park@example.com',         'Heron ANC',            24900, '2026-06-09'),
    -- Expired.
    ('AO-11873', 'renee.dubois@example.com',    'Finch On-Ear',         12900, '2024-09-09'),
    ('AO-13308', 'elena.rossi@example.com',     'Wren Buds',             7900, '2025-01-17'),
    -- Over $400.
    ('AO-12640', 'noah.fischer@example.com',    'Condor Reference',     54900, '2024-12-01'), -- also expired
    ('AO-19004', 'daniel.reyes@example.com',    'Condor Reference',     54900, '2026-02-11'),
    -- A repeat claimant.
    ('AO-14102', 'viktor.petrov@example.com',   'Wren Buds',             7900, '2025-03-21'), -- also expired
    ('AO-17765', 'viktor.petrov@example.com',   'Heron ANC',            24900, '2025-12-12'),
    -- Either side of each limit.
    ('AO-20431', 'lucas.meyer@example.com',     'Heron ANC',            24900, '2026-05-16'), -- 30 days
    ('AO-20428', 'hana.sato@example.com',       'Finch On-Ear',         12900, '2026-05-15'), -- 31 days
    ('AO-15230', 'omar.haddad@example.com',     'Heron ANC',            24900, '2025-06-15'), -- 365 days
    ('AO-15219', 'grace.lindqvist@example.com', 'Heron ANC',            24900, '2025-06-14'), -- 366 days
    ('AO-19350', 'ingrid.berg@example.com',     'Osprey Studio',        40000, '2026-03-02'),
    ('AO-19377', 'sam.whitlock@example.com',    'Osprey Studio Walnut', 40001, '2026-03-04');

INSERT OR IGNORE INTO claims VALUES
    (7001, 'AO-14102', 'replace', 'The case does not charge.',    '2025-08-04'),
    (7002, 'AO-17765', 'repair',  'The left hinge is loose.',     '2026-02-19'),
    (7003, 'AO-18051', 'repair',  'The right bud is very quiet.', '2026-03-10');
