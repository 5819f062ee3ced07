//! `floor PID`: empty probes at hsatrace's sites, until it is killed. `cargo xtask bench` runs it.

fn main() -> anyhow::Result<()> {
    let pid = std::env::args().nth(1).unwrap_or_default().parse()?;
    let _probes = hsatrace::bench::floor(pid)?;
    eprintln!("floor: attached");
    loop {
        std::thread::park();
    }
}
