//! The tables of rocpd 3.0.0. Its tools compare each with their own, and refuse any other.

use std::fmt::Write;

/// Each table's name and its columns after `id` and `guid`. A column is an INTEGER unless a type
/// follows, and `!` makes it NOT NULL. A type in brackets lists the texts that are allowed.
const TABLES: [(&str, &str); 20] = [
    ("metadata", "tag:TEXT! value:TEXT!"),
    ("string", "string:TEXT!"),
    (
        "info_node",
        "hash:BIGINT! machine_id:TEXT! system_name:TEXT hostname:TEXT release:TEXT \
        version:TEXT hardware_name:TEXT domain_name:TEXT",
    ),
    (
        "info_process",
        "nid! ppid pid! init:BIGINT fini:BIGINT start:BIGINT end:BIGINT command:TEXT \
        environment extdata",
    ),
    ("info_thread", "nid! ppid pid! tid! name:TEXT start:BIGINT end:BIGINT extdata"),
    (
        "info_agent",
        "nid! pid! type:[CPU/GPU] absolute_index logical_index type_index uuid name:TEXT \
        model_name:TEXT vendor_name:TEXT product_name:TEXT user_name:TEXT extdata",
    ),
    ("info_queue", "nid! pid! name:TEXT extdata"),
    ("info_stream", "nid! pid! name:TEXT extdata"),
    (
        "info_code_object",
        "nid! pid! agent_id uri:TEXT load_base:BIGINT load_size:BIGINT \
        load_delta:BIGINT storage_type:[FILE/MEMORY] extdata",
    ),
    (
        "info_kernel_symbol",
        "nid! pid! code_object_id! kernel_name:TEXT display_name:TEXT \
        kernel_object kernarg_segment_size kernarg_segment_alignment group_segment_size \
        private_segment_size sgpr_count arch_vgpr_count accum_vgpr_count extdata",
    ),
    ("track", "nid! pid tid name_id extdata"),
    ("event", "category_id stack_id parent_stack_id correlation_id call_stack line_info extdata"),
    ("arg", "event_id! position! type:TEXT! name:TEXT! value:TEXT extdata"),
    ("region", "nid! pid! tid! start:BIGINT! end:BIGINT! name_id! event_id extdata"),
    ("sample", "track_id! timestamp:BIGINT! event_id extdata"),
    (
        "kernel_dispatch",
        "nid! pid! tid agent_id! kernel_id! dispatch_id! queue_id! stream_id! \
        start:BIGINT! end:BIGINT! private_segment_size group_segment_size workgroup_size_x! \
        workgroup_size_y! workgroup_size_z! grid_size_x! grid_size_y! grid_size_z! region_name_id \
        event_id extdata",
    ),
    (
        "memory_copy",
        "nid! pid! tid start:BIGINT! end:BIGINT! name_id! dst_agent_id dst_address \
        src_agent_id src_address size! queue_id stream_id region_name_id event_id extdata",
    ),
    (
        "memory_allocate",
        "nid! pid! tid agent_id type:[ALLOC/FREE/REALLOC/RECLAIM] \
        level:[REAL/VIRTUAL/SCRATCH] start:BIGINT! end:BIGINT! address size! queue_id stream_id \
        event_id extdata",
    ),
    (
        "info_pmc",
        "nid! pid! agent_id target_arch:[CPU/GPU] event_code:INT instance_id name:TEXT! \
        symbol:TEXT! description:TEXT long_description:TEXT component:TEXT units:TEXT \
        value_type:[ABS/ACCUM/RELATIVE] block:TEXT expression:TEXT is_constant is_derived extdata",
    ),
    ("pmc_event", "event_id pmc_id! value:REAL extdata"),
];

fn definition(table: &str, name: &str, declared: &str, required: bool) -> String {
    let options = declared.strip_prefix('[').and_then(|options| options.strip_suffix(']'));
    let plain = format!("{declared}{}", if required { " NOT NULL" } else { "" });
    match (table, name) {
        ("pmc_event", "extdata") => r#"JSONB DEFAULT "{}""#.to_owned(),
        (_, "extdata" | "environment" | "call_stack" | "line_info") => {
            r#"JSONB DEFAULT "{}" NOT NULL"#.to_owned()
        }
        ("string", "string") | ("info_node", "hash" | "machine_id") => plain + " UNIQUE",
        ("info_pmc", "long_description" | "units") => plain + r#" DEFAULT """#,
        ("pmc_event", "value") => plain + " DEFAULT 0.0",
        _ if let Some(options) = options => {
            format!("TEXT CHECK (\"{name}\" IN ('{}'))", options.replace('/', "', '"))
        }
        _ => plain,
    }
}

/// The table whose ids a column holds.
fn parent(table: &str, column: &str) -> Option<&'static str> {
    let parent = match column {
        "nid" => "info_node",
        "pid" => "info_process",
        "tid" => "info_thread",
        "agent_id" | "src_agent_id" | "dst_agent_id" => "info_agent",
        "name_id" | "region_name_id" | "category_id" => "string",
        "kernel_id" => "info_kernel_symbol",
        "code_object_id" => "info_code_object",
        "queue_id" => "info_queue",
        "stream_id" => "info_stream",
        "pmc_id" => "info_pmc",
        "track_id" => "track",
        "event_id" => "event",
        _ => return None,
    };
    (parent != table).then_some(parent)
}

/// The statements that make the tables of the run `guid`, whose names end in `suffix`, and the views.
pub(super) fn create(guid: &str, suffix: &str) -> String {
    let mut sql = String::new();
    for (table, columns) in TABLES {
        let mut parts = vec![r#""id" INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT"#.to_owned()];
        parts.extend(
            (table != "metadata").then(|| format!(r#""guid" TEXT DEFAULT "{guid}" NOT NULL"#)),
        );
        let mut keys = Vec::new();
        for column in columns.split(' ') {
            let bare = column.trim_end_matches('!');
            let (name, declared) = bare.split_once(':').unwrap_or((bare, "INTEGER"));
            parts.push(format!("\"{name}\" {}", definition(table, name, declared, bare != column)));
            keys.extend(parent(table, name).map(|parent| (name, parent)));
        }
        // Keys come in the order of their columns, but for these pairs.
        let swapped = match table {
            "memory_copy" | "memory_allocate" => "queue_id",
            "pmc_event" => "event_id",
            _ => "",
        };
        if let Some(first) = keys.iter().position(|(name, _)| *name == swapped) {
            keys.swap(first, first + 1);
        }
        parts.extend(keys.iter().map(|(name, parent)| {
            format!(
                "FOREIGN KEY ({name}) REFERENCES `rocpd_{parent}{suffix}` (id) ON UPDATE CASCADE"
            )
        }));
        let _ =
            writeln!(sql, "CREATE TABLE `rocpd_{table}{suffix}` (\n  {}\n);", parts.join(",\n  "));
        let _ =
            writeln!(sql, "CREATE VIEW `rocpd_{table}` AS SELECT * FROM `rocpd_{table}{suffix}`;");
    }
    sql + include_str!("views.sql")
}
