//! The thread that handles signals, the metrics' listener, and the socket for snapshots.

use std::{
    collections::VecDeque,
    fs,
    io::{self, Read},
    net,
    os::{linux::net::SocketAddrExt, unix::net as unix},
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, ensure};
use libc::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    runtime::Runtime,
    sync::oneshot,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    directory::{Directory, RUNNING},
    metrics::Metrics,
    recorder::Snapshot,
    settings::Settings,
};
use crate::{
    Handle,
    host::{self, clock::now_ns},
    signals::Signals,
};

const SOCKET: &str = "socket";
const MAX_CLIENTS: usize = 256;
const MAX_REQUEST_BYTES: usize = 8192;
const CLIENT_TIME: Duration = Duration::from_secs(5);
const CONFIG_EVERY: Duration = Duration::from_secs(2);
const SNAPSHOT_TIME: Duration = Duration::from_secs(60);
/// An accept that fails, as it does with no descriptors left, would fail again at once.
const AFTER_FAILURE: Duration = Duration::from_millis(100);

/// What the daemon's own thread is asked to do.
pub enum Request {
    Reload(anyhow::Result<Settings>),
    Snapshot(oneshot::Sender<Snapshot>),
    /// The session has been told to stop.
    Stopping,
}

/// The listeners and signal handlers. They are made before the attach, so that their errors come
/// early and no signal is fatal meanwhile.
pub struct Service {
    runtime: Runtime,
    signals: Signals,
    http: Option<TcpListener>,
    control: UnixListener,
    pub address: Option<net::SocketAddr>,
}

impl Service {
    /// The caller holds the directory's lock.
    pub fn new(top: &Path, listen: Option<&str>) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let _context = runtime.enter();
        // With SIGXFSZ caught, a limit on file size becomes an error from the write.
        let signals = Signals::catch([SIGINT, SIGTERM, SIGHUP, SIGXFSZ])?;
        let bind = |address| {
            let listener = net::TcpListener::bind(address).with_context(|| {
                format!("cannot listen on {address}; give a free address such as 127.0.0.1:9464")
            })?;
            listener.set_nonblocking(true)?;
            anyhow::Ok(TcpListener::from_std(listener)?)
        };
        let http = listen.map(bind).transpose()?;
        let address = http.as_ref().map(TcpListener::local_addr).transpose()?;
        let folder = Directory::create(top, RUNNING)?;
        let _ = fs::remove_file(folder.path(SOCKET));
        let control = UnixListener::bind(folder.path(SOCKET))
            .with_context(|| format!("cannot make a socket in {}", folder.name.display()))?;
        Ok(Self { signals, http, control, address, runtime })
    }

    pub fn start(
        self,
        config: Option<PathBuf>,
        session: Handle,
        metrics: Metrics,
    ) -> io::Result<mpsc::Receiver<Request>> {
        let Self { runtime, mut signals, http, control, .. } = self;
        let (requests, received) = mpsc::channel();
        let requester = Requester { requests, session };
        if let Some(http) = http {
            runtime.spawn(serve_http(http, metrics));
        }
        runtime.spawn(serve_snapshots(control, requester.clone()));
        let follow_signals = async move {
            let reload = || requester.send(Request::Reload(Settings::load(config.as_deref())));
            // Kubernetes updates a ConfigMap by swapping a link, and sends no signal.
            let target = || fs::canonicalize(config.as_ref()?).ok();
            let mut last_target = target();
            loop {
                tokio::select! {
                    number = signals.next() => match number {
                        SIGINT | SIGTERM => requester.stop(),
                        SIGHUP => reload(),
                        _ => {}
                    },
                    _ = sleep(CONFIG_EVERY), if config.is_some() => {
                        if let Some(now) = target().filter(|now| Some(now) != last_target.as_ref()) {
                            last_target = Some(now);
                            reload();
                        }
                    }
                }
            }
        };
        let serve = move || runtime.block_on(follow_signals);
        host::spawn("service", serve)?;
        Ok(received)
    }
}

#[derive(Clone)]
struct Requester {
    requests: mpsc::Sender<Request>,
    session: Handle,
}

impl Requester {
    /// The flush wakes the thread that waits for records.
    fn send(&self, request: Request) {
        let _ = self.requests.send(request);
        self.session.flush();
    }

    fn stop(&self) {
        self.send(Request::Stopping);
        self.session.stop_because("signal");
    }
}

async fn serve_http(listener: TcpListener, metrics: Metrics) {
    let mut clients = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(AFTER_FAILURE).await;
            continue;
        };
        // The oldest makes room, so that idle connections cannot keep a scrape out.
        clients.retain(|client| !client.is_finished());
        if clients.len() == MAX_CLIENTS {
            clients.pop_front().inspect(JoinHandle::abort);
        }
        let metrics = metrics.clone();
        let serve = async move { _ = timeout(CLIENT_TIME, answer(stream, &metrics)).await };
        clients.push_back(tokio::spawn(serve));
    }
}

async fn answer(mut stream: TcpStream, metrics: &Metrics) -> io::Result<()> {
    let (mut bytes, mut filled) = (vec![0; MAX_REQUEST_BYTES], 0);
    let ((status, body), is_head) = loop {
        let count = stream.read(&mut bytes[filled..]).await?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                let (method, target) = (request.method.unwrap_or(""), request.path.unwrap_or(""));
                break (page(method, target, metrics), method == "HEAD");
            }
            Ok(httparse::Status::Partial) if count > 0 => {}
            _ => break (("400 Bad Request", "expected HTTP, in at most 8 KiB\n".into()), false),
        }
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nAllow: GET, HEAD\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + if is_head { "" } else { &body }).as_bytes()).await?;
    stream.shutdown().await
}

fn page(method: &str, target: &str, metrics: &Metrics) -> (&'static str, String) {
    match (method, target.split('?').next()) {
        ("GET" | "HEAD", Some("/metrics")) => ("200 OK", metrics.lock().render()),
        ("GET" | "HEAD", Some("/healthz")) => match metrics.lock().health_error(now_ns()) {
            None => ("200 OK", "ok\n".into()),
            Some(error) => ("503 Service Unavailable", error + "\n"),
        },
        ("GET" | "HEAD", _) => ("404 Not Found", "there are /metrics and /healthz\n".into()),
        _ => ("405 Method Not Allowed", "nothing here can be changed\n".into()),
    }
}

/// A connection is a request for a snapshot. The answer is the trace's length, and then the trace.
async fn serve_snapshots(listener: UnixListener, requester: Requester) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => _ = timeout(SNAPSHOT_TIME, send_snapshot(stream, &requester)).await,
            Err(_) => sleep(AFTER_FAILURE).await,
        }
    }
}

async fn send_snapshot(mut stream: UnixStream, requester: &Requester) -> anyhow::Result<()> {
    ensure!(stream.peer_cred()?.uid() == 0);
    let (reply, snapshot) = oneshot::channel();
    requester.send(Request::Snapshot(reply));
    let mut trace = Vec::new();
    snapshot.await?.write(&mut trace)?;
    stream.write_u64_le(trace.len() as u64).await?;
    Ok(stream.write_all(&trace).await?)
}

/// Tells systemd, if that started us, that we are watching.
pub fn notify_ready() -> io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => unix::SocketAddr::from_abstract_name(name),
        None => unix::SocketAddr::from_pathname(name),
    };
    unix::UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}

/// Asks the daemon of `top` for its flight recorder.
pub fn fetch_snapshot(top: &Path) -> anyhow::Result<Vec<u8>> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can ask for a snapshot, since it shows every user's processes; run it with sudo"
    );
    let folder = Directory::open(top, RUNNING)?;
    let mut stream = unix::UnixStream::connect(folder.path(SOCKET)).with_context(|| {
        format!("no daemon runs on {0}; start `hsatrace daemon --dir {0}`", top.display())
    })?;
    stream.set_read_timeout(Some(SNAPSHOT_TIME))?;
    let mut bytes = Vec::new();
    let read = stream.read_to_end(&mut bytes);
    read.context("the daemon does not answer; see whether it is stopped")?;
    let is_whole = bytes.starts_with(&(bytes.len() as u64).wrapping_sub(8).to_le_bytes());
    ensure!(is_whole, "the daemon ended before it had answered");
    bytes.drain(..8);
    Ok(bytes)
}
