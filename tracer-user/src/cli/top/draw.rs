//! Lays `top`'s tables out for the size of the terminal. All text passes through [`Table`], or is
//! otherwise made printable.

use hsatrace_trace::text::{Table, bytes, count, cut, printable, short_names};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::Stylize,
    text::Line,
    widgets::Paragraph,
};

use super::view::{History, View};
use crate::{
    activity::{Client, Monitor},
    cli::ps::{self, HEADINGS, Row, percent, rate},
};

/// From this width on, each process has a sparkline too.
const WIDE: usize = 120;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const LIST_KEYS: &str = "↑↓ select  Enter queues and kernels  s sort  r reverse  q quit";
const DETAIL_KEYS: &str = "↑↓ scroll kernels  Esc back  q quit";

pub fn draw(frame: &mut Frame, view: &View, monitor: &Monitor) {
    let (width, height) = (usize::from(frame.area().width), frame.area().height);
    let top = match view.opened.map(|(pid, _)| (pid, view.client(pid))) {
        None => gpus(view, monitor, width).to_string(),
        Some((_, Some(client))) => {
            let threads = view.threads.iter().map(|line| cut(&printable(line), width) + "\n");
            format!("{}\n{}{}", title(client), String::from_iter(threads), queues(client, width))
        }
        Some((pid, None)) => format!("pid {pid} no longer uses a GPU"),
    };
    let mut top: Vec<_> = top.lines().map(String::from).collect();
    let room = usize::from(height / 2).max(2);
    if top.len() > room {
        let hidden = top.drain(room - 1..).count();
        top.push(format!("and {hidden} more, for which the terminal is too short"));
    }
    let notice = monitor.blind_spot.as_deref().map(printable);
    let heights = [
        Constraint::Length(top.len() as u16 + 1),
        Constraint::Fill(1),
        Constraint::Length(notice.is_some().into()),
        Constraint::Length(1),
    ];
    let [top_area, list_area, notice_area, keys_area] =
        Layout::vertical(heights).areas(frame.area());
    let headings = [0, if view.opened.is_some() { view.threads.len() + 1 } else { 0 }];
    let top = top.into_iter().enumerate().map(|(place, line)| match headings.contains(&place) {
        true => Line::from(line).bold(),
        false => Line::from(line),
    });
    frame.render_widget(Paragraph::new(top.collect::<Vec<_>>()), top_area);
    match view.opened {
        None => processes(frame, list_area, view),
        Some((pid, scroll)) => {
            let table = view.client(pid).map(|client| kernels(client, width));
            table.inspect(|table| list(frame, list_area, table, scroll, None));
        }
    }
    frame.render_widget(Line::from(notice.unwrap_or_default()).yellow(), notice_area);
    let keys = if view.opened.is_some() { DETAIL_KEYS } else { LIST_KEYS };
    frame.render_widget(Line::from(keys).dim(), keys_area);
}

/// Draws a table's headings, and its rows from `first`.
fn list(frame: &mut Frame, area: Rect, table: &Table, first: usize, selected: Option<usize>) {
    let (text, width) = (table.to_string(), usize::from(area.width));
    let mut lines = text.lines().map(|line| Line::from(format!("{:width$}", cut(line, width))));
    let headings = lines.next().map(Stylize::bold);
    let rows = lines.enumerate().skip(first).take(area.height.into());
    let rows = rows.map(|(place, row)| if Some(place) == selected { row.reversed() } else { row });
    frame.render_widget(Paragraph::new(headings.into_iter().chain(rows).collect::<Vec<_>>()), area);
}

fn gpus(view: &View, monitor: &Monitor, width: usize) -> Table {
    let headings =
        [">IDX", ">GPU", "NAME", ">VRAM USED", ">OF", ">POWER", ">TEMP", ">BUSY", "HISTORY"];
    let mut table = Table::new(&headings);
    let mut gpus: Vec<_> = monitor.gpus.iter().collect();
    gpus.sort_by_key(|(_, (agent, _))| agent.gpu_index);
    for (gpu_id, (agent, gauges)) in gpus {
        let cells = [
            agent.gpu_index.map(|index| index.to_string()),
            Some(gpu_id.to_string()),
            agent.product.clone().filter(|_| width >= WIDE).or(agent.name.clone()),
            gauges.vram_used_bytes.map(bytes),
            agent.vram_bytes.map(bytes),
            gauges.power_watts.map(|watts| format!("{watts:.0} W")),
            gauges.temperature_celsius.map(|celsius| format!("{celsius:.0}°C")),
            gauges.busy_percent.map(percent),
            view.of_gpus.get(gpu_id).map(|history| sparkline(history, width / 4)),
        ];
        table.row(cells.map(Option::unwrap_or_default));
    }
    table
}

fn processes(frame: &mut Frame, area: Rect, view: &View) {
    let (rows, width) = (view.rows(), usize::from(area.width));
    if rows.is_empty() {
        let text =
            view.clients.as_ref().map_or("Measuring…", |_| "No process is seen to use a GPU.");
        return frame.render_widget(text, area);
    }
    let (column, descends) = view.order();
    let mut headings = HEADINGS.map(String::from).to_vec();
    headings[column].push(if descends { '▼' } else { '▲' });
    // A column with nothing in it would only take room from the kernel's.
    let cells: Vec<_> = rows.iter().map(Row::cells).collect();
    let is_shown: [bool; HEADINGS.len()] = std::array::from_fn(|place| {
        place == column || cells.iter().any(|row| row.get(place).is_none_or(|it| !it.is_empty()))
    });
    let mut headings: Vec<_> = shown(headings, &is_shown).collect();
    let kernel_column = headings.len() - 2;
    headings.splice(kernel_column..kernel_column, (width >= WIDE).then(|| "HISTORY".to_owned()));
    let headings: Vec<_> = headings.iter().map(String::as_str).collect();
    let figures = rows.iter().zip(cells).map(|(row, cells)| {
        let history = view.of_rows.get(&row.key()).filter(|_| width >= WIDE);
        let cells = cells.map(|cell| cut(&printable(&cell), (width / 6).max(12)));
        let history = history.map(|history| sparkline(history, width / 10));
        Vec::from_iter(shown(cells, &is_shown).chain(history))
    });
    let figures: Vec<_> = figures.collect();
    // The kernel and the command share what the figures leave.
    let mut measure = Table::new(&headings[..headings.len() - 1]);
    figures.iter().for_each(|figures| measure.row(figures.clone()));
    let room = width.saturating_sub(measure.last_column_offset());
    let kernels = ps::kernel_cells(&rows, (room * 3 / 5).max(13));
    let mut table = Table::new(&headings);
    for ((row, figures), kernel) in rows.iter().zip(figures).zip(kernels) {
        table.row(figures.into_iter().chain([kernel, cut(&row.command(), width)]));
    }
    let selected = view.selection(&rows);
    list(frame, area, &table, (selected + 2).saturating_sub(area.height.into()), Some(selected));
}

fn shown<T>(cells: impl IntoIterator<Item = T>, is_shown: &[bool]) -> impl Iterator<Item = T> {
    cells.into_iter().zip(is_shown).filter_map(|(cell, is_shown)| is_shown.then_some(cell))
}

fn title(client: &Client) -> String {
    let row = Row { client, load: None };
    let [_, _, pid, user, place, ..] = row.cells();
    let rank = client.process.rank.map(|rank| format!("rank {rank}")).unwrap_or_default();
    let refusal = if client.permitted { "" } else { "(not permitted)" }.to_owned();
    let parts = [format!("pid {pid}"), user, place, rank, refusal, row.command()];
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    printable(&parts.join("  ")).into_owned()
}

fn queues(client: &Client, width: usize) -> Table {
    let all = client.gpus.iter().flat_map(|gpu| gpu.queues.iter().map(|queue| (gpu.gpu_id, queue)));
    let rows = all.map(|(gpu_id, queue)| {
        let figures = vec![
            gpu_id.to_string(),
            queue.queue.to_string(),
            queue.pending.map(count).unwrap_or_default(),
            rate(queue.dispatches_per_s),
            queue.busy_percent.map(percent).unwrap_or_default(),
        ];
        (figures, queue.oldest.as_deref().unwrap_or_default())
    });
    let headings = [">GPU", ">QUEUE", ">PENDING", ">DISP/S", ">BUSY", "OLDEST UNFINISHED"];
    ending_in_kernels(&headings, rows.collect(), width)
}

fn kernels(client: &Client, width: usize) -> Table {
    let all = client.gpus.iter().flat_map(|gpu| gpu.kernels.iter().map(|load| (gpu.gpu_id, load)));
    let rows = all.map(|(gpu_id, load)| {
        let busy = load.busy_percent.map(percent).unwrap_or_default();
        (vec![gpu_id.to_string(), rate(load.dispatches_per_s), busy], load.kernel.as_str())
    });
    ending_in_kernels(&[">GPU", ">DISP/S", ">SAMPLED", "KERNEL"], rows.collect(), width)
}

/// A table whose last column has kernels' names, shortened to the room that is left.
fn ending_in_kernels(headings: &[&str], rows: Vec<(Vec<String>, &str)>, width: usize) -> Table {
    let (mut measure, mut table) = (Table::new(headings), Table::new(headings));
    rows.iter().for_each(|(figures, _)| measure.row(figures));
    let room = width.saturating_sub(measure.last_column_offset()).max(16);
    let names = short_names(&rows.iter().map(|row| row.1).collect::<Vec<_>>(), room);
    for ((figures, _), name) in rows.into_iter().zip(names) {
        table.row(figures.into_iter().chain([name]));
    }
    table
}

/// The latest values on a scale of 0 to 100, in exactly `width` cells. What is unknown is blank.
fn sparkline(history: &History, width: usize) -> String {
    let level = |percent: f64| LEVELS[((percent * 0.08) as usize).min(LEVELS.len() - 1)];
    let latest = history.iter().skip(history.len().saturating_sub(width));
    format!("{:width$}", latest.map(|value| value.map_or(' ', level)).collect::<String>())
}
