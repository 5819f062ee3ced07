-- The views that people query with sqlite3. The `rocpd` command makes its own.
-- Those that total time count measurements, and the kernels' estimates, which are drawn to add up.

CREATE VIEW processes AS
SELECT p.nid, n.machine_id, n.system_name, n.hostname, p.guid, p.ppid, p.pid, p.init, p.start,
    p.end, p.fini, p.command
FROM rocpd_info_process p JOIN rocpd_info_node n ON n.id = p.nid;

CREATE VIEW threads AS
SELECT t.nid, n.machine_id, n.system_name, n.hostname, t.guid, t.ppid, t.pid, t.tid, t.start, t.end,
    t.name
FROM rocpd_info_thread t JOIN rocpd_info_node n ON n.id = t.nid;

CREATE VIEW code_objects AS
SELECT c.id, c.guid, c.nid, c.pid, a.absolute_index AS agent_abs_index, c.uri, c.load_base,
    c.load_size, c.load_delta, c.storage_type AS storage_type_str
FROM rocpd_info_code_object c LEFT JOIN rocpd_info_agent a ON a.id = c.agent_id;

CREATE VIEW kernel_symbols AS
SELECT id, guid, nid, pid, id AS kernel_id, code_object_id, kernel_name, display_name,
    group_segment_size, private_segment_size, sgpr_count, arch_vgpr_count, accum_vgpr_count,
    json_extract(extdata, '$.formatted_kernel_name') AS formatted_kernel_name,
    json_extract(extdata, '$.demangled_kernel_name') AS demangled_kernel_name,
    json_extract(extdata, '$.truncated_kernel_name') AS truncated_kernel_name
FROM rocpd_info_kernel_symbol;

CREATE VIEW regions AS
SELECT r.id, r.guid, c.string AS category, n.string AS name, r.nid, r.pid, r.tid, r.start, r.end,
    r.end - r.start AS duration, r.event_id, e.stack_id, e.parent_stack_id,
    e.correlation_id AS corr_id, e.extdata, e.call_stack, e.line_info
FROM rocpd_region r JOIN rocpd_event e ON e.id = r.event_id
JOIN rocpd_string c ON c.id = e.category_id JOIN rocpd_string n ON n.id = r.name_id;

CREATE VIEW region_args AS
SELECT r.id, r.guid, r.nid, r.pid, a.type, a.name, a.value
FROM rocpd_region r JOIN rocpd_arg a ON a.event_id = r.event_id;

CREATE VIEW samples AS
SELECT s.id, s.guid, c.string AS category, n.string AS name, t.nid, t.pid, t.tid, s.timestamp,
    s.event_id, e.stack_id, e.parent_stack_id, e.correlation_id AS corr_id, e.extdata, e.call_stack,
    e.line_info
FROM rocpd_sample s JOIN rocpd_event e ON e.id = s.event_id JOIN rocpd_track t ON t.id = s.track_id
JOIN rocpd_string c ON c.id = e.category_id JOIN rocpd_string n ON n.id = t.name_id;

CREATE VIEW regions_and_samples AS
SELECT * FROM regions UNION ALL
SELECT id, guid, category, name, nid, pid, tid, timestamp, timestamp, 0, event_id, stack_id,
    parent_stack_id, corr_id, extdata, call_stack, line_info
FROM samples;

CREATE VIEW kernels AS
SELECT k.id, k.guid, k.tid, 'KERNEL_DISPATCH' AS category, '' AS region, s.display_name AS name,
    k.nid, k.pid, a.absolute_index AS agent_abs_index, a.logical_index AS agent_log_index,
    a.type_index AS agent_type_index, a.type AS agent_type, s.code_object_id, k.kernel_id,
    k.dispatch_id, k.stream_id, k.queue_id, q.name AS queue, t.name AS stream, k.start, k.end,
    k.end - k.start AS duration, k.grid_size_x AS grid_x, k.grid_size_y AS grid_y,
    k.grid_size_z AS grid_z, k.workgroup_size_x AS workgroup_x, k.workgroup_size_y AS workgroup_y,
    k.workgroup_size_z AS workgroup_z, k.group_segment_size AS lds_size,
    k.private_segment_size AS scratch_size, s.arch_vgpr_count AS vgpr_count, s.accum_vgpr_count,
    s.sgpr_count, s.group_segment_size AS static_lds_size,
    s.private_segment_size AS static_scratch_size, e.stack_id, e.parent_stack_id,
    e.correlation_id AS corr_id, coalesce(json_extract(e.extdata, '$.timing'), 'measured') AS timing
FROM rocpd_kernel_dispatch k JOIN rocpd_event e ON e.id = k.event_id
JOIN rocpd_info_kernel_symbol s ON s.id = k.kernel_id JOIN rocpd_info_agent a ON a.id = k.agent_id
JOIN rocpd_info_queue q ON q.id = k.queue_id JOIN rocpd_info_stream t ON t.id = k.stream_id;

CREATE VIEW memory_copies AS
SELECT m.id, m.guid, 'MEMORY_COPY' AS category, m.nid, m.pid, m.tid, m.start, m.end,
    m.end - m.start AS duration, n.string AS name, m.stream_id, m.queue_id, m.size,
    dst.name AS dst_device, dst.absolute_index AS dst_agent_abs_index, dst.type AS dst_agent_type,
    src.name AS src_device, src.absolute_index AS src_agent_abs_index, src.type AS src_agent_type,
    e.stack_id, e.parent_stack_id, e.correlation_id AS corr_id,
    coalesce(json_extract(e.extdata, '$.timing'), 'measured') AS timing
FROM rocpd_memory_copy m JOIN rocpd_event e ON e.id = m.event_id
JOIN rocpd_string n ON n.id = m.name_id JOIN rocpd_info_agent dst ON dst.id = m.dst_agent_id
JOIN rocpd_info_agent src ON src.id = m.src_agent_id;

CREATE VIEW memory_allocations AS
SELECT m.id, m.guid, 'MEMORY_ALLOCATION' AS category, m.nid, m.pid, m.tid, m.start, m.end,
    m.end - m.start AS duration, m.type, m.level, a.name AS agent_name,
    a.absolute_index AS agent_abs_index, a.type AS agent_type, m.address, m.size, e.stack_id,
    e.parent_stack_id, e.correlation_id AS corr_id
FROM rocpd_memory_allocate m JOIN rocpd_event e ON e.id = m.event_id
LEFT JOIN rocpd_info_agent a ON a.id = m.agent_id;

CREATE VIEW top_kernels AS
SELECT name, count(*) AS total_calls, sum(duration) / 1e3 AS total_duration,
    avg(duration) / 1e3 AS average, 1e2 * sum(duration) / sum(sum(duration)) OVER () AS percentage
FROM kernels WHERE timing != 'none' GROUP BY name ORDER BY total_duration DESC;

CREATE VIEW top AS
SELECT name, count(*) AS total_calls, sum(duration) / 1e3 AS total_duration,
    avg(duration) / 1e3 AS average, 1e2 * sum(duration) / sum(sum(duration)) OVER () AS percentage
FROM (
    SELECT name, duration FROM kernels WHERE timing != 'none'
    UNION ALL SELECT name, duration FROM memory_copies WHERE timing = 'measured'
    UNION ALL SELECT name, duration FROM regions WHERE json_extract(extdata, '$.timing') IS NULL
)
GROUP BY name ORDER BY total_duration DESC;

CREATE VIEW busy AS
SELECT *, 1.0 * GpuTime / WallTime AS Busy FROM (
    SELECT agent AS agent_id, type, sum(duration) AS GpuTime,
        max(max(finish)) OVER () - min(min(start)) OVER () AS WallTime
    FROM (
        SELECT agent_abs_index AS agent, agent_type AS type, start, "end" AS finish, duration
        FROM kernels WHERE timing != 'none'
        UNION ALL SELECT dst_agent_abs_index, dst_agent_type, start, "end", duration
        FROM memory_copies WHERE timing = 'measured'
    )
    GROUP BY agent
);
