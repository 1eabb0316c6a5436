//! Opens malloc windows, one at a time, on a thread of its own: whatever the engine is busy with,
//! a window closes when its allowance is spent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use aya::maps::{Array, MapData};
use leakwatch_common::{SIZE_OCTAVES, Window};

use super::attach::{AllocatorProbes, Handler, Point, close_in};
use super::{Calibration, CounterMap, GpuProber, Plain};
use crate::analysis::policy::governor::{Phase, WindowPlan};
use crate::clock;
use crate::observation::{Seconds, WindowOutcome};
use crate::target::Process;

const POLL: Duration = Duration::from_millis(1);

pub struct WindowRequest {
    pub process: Arc<Process>,
    pub probes: Arc<AllocatorProbes>,
    pub plan: WindowPlan,
}

#[derive(Debug, thiserror::Error)]
pub enum WindowError {
    #[error(
        "the process has a seccomp filter, and on this kernel a return probe could make that kill it (fixed in Linux 6.14 and in stable updates)"
    )]
    Seccomp,
    #[error("the process uses shadow stacks, on which a return probe can be fatal")]
    ShadowStack,
    #[error("the process has ended")]
    Ended,
    #[error("the probes could not be attached: {0:#}")]
    Attach(#[from] anyhow::Error),
}

enum Job {
    Calibrate,
    Open(WindowRequest),
}

enum Done {
    Calibrated(Result<Calibration, String>),
    Closed(Box<Result<WindowOutcome, WindowError>>),
}

pub struct Tracer {
    /// `None` if uprobes did not load.
    pub gpu_prober: Option<Arc<GpuProber>>,
    jobs: Option<mpsc::Sender<Job>>,
    done: mpsc::Receiver<Done>,
    thread: Option<JoinHandle<()>>,
    hurry: Arc<AtomicBool>,
    busy: bool,
    closes_at_once: bool,
    calibration: Option<Result<Calibration, String>>,
}

impl Tracer {
    pub(super) fn start(
        gpu_prober: Option<Arc<GpuProber>>,
        window: Array<MapData, Plain<Window>>,
        counters: CounterMap,
    ) -> std::io::Result<Self> {
        let ((jobs, queue), (report, done)) = (mpsc::channel(), mpsc::channel());
        let hurry = Arc::new(AtomicBool::new(false));
        let closes_at_once = gpu_prober.as_ref().is_some_and(|gpu_prober| gpu_prober.method.closes_at_once());
        let calibration = gpu_prober.is_none().then(|| Err("the malloc probes did not load".to_owned()));
        let spawn = |gpu_prober| {
            let worker = Worker { gpu_prober, window, counters, hurry: hurry.clone(), last_id: 0 };
            std::thread::Builder::new().name("windows".into()).spawn(move || worker.serve(&queue, &report))
        };
        let thread = gpu_prober.clone().map(spawn).transpose()?;
        Ok(Self { gpu_prober, jobs: Some(jobs), done, thread, hurry, busy: false, closes_at_once, calibration })
    }

    fn send(&mut self, job: Job) {
        self.hurry.store(false, Ordering::Relaxed);
        self.busy = self.jobs.as_ref().is_some_and(|jobs| jobs.send(job).is_ok());
    }

    /// `None` until it has been measured, which the first call sets off.
    pub fn calibration(&mut self) -> Option<&Result<Calibration, String>> {
        if self.calibration.is_none() && !self.busy {
            self.send(Job::Calibrate);
        }
        self.calibration.as_ref()
    }

    /// How long a window's traps stay after it is told to close.
    pub fn tail(&self, probes: &AllocatorProbes) -> Seconds {
        match &self.calibration {
            Some(Ok(calibration)) if !self.closes_at_once => calibration.close * (2 * probes.points.len() - 1) as f64,
            _ => 0.0,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.busy
    }

    pub fn open(&mut self, request: WindowRequest) {
        self.send(Job::Open(request));
    }

    pub fn close_early(&self) {
        self.hurry.store(true, Ordering::Relaxed);
    }

    /// The window that has just closed, if one has.
    pub fn poll(&mut self) -> Option<Result<WindowOutcome, WindowError>> {
        let done = self.done.try_recv().ok()?;
        self.busy = false;
        match done {
            Done::Calibrated(calibration) => self.calibration = Some(calibration),
            Done::Closed(outcome) => return Some(*outcome),
        }
        None
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.close_early();
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    gpu_prober: Arc<GpuProber>,
    window: Array<MapData, Plain<Window>>,
    counters: CounterMap,
    hurry: Arc<AtomicBool>,
    last_id: u32,
}

impl Worker {
    fn serve(mut self, queue: &mpsc::Receiver<Job>, report: &mpsc::Sender<Done>) {
        let mut calibration = None;
        for job in queue {
            let done = match (job, &calibration) {
                (Job::Open(request), Some(calibration)) => Done::Closed(Box::new(self.trace(&request, calibration))),
                _ => {
                    let measured = self.calibrate().map_err(|error| super::summary(&error));
                    log::debug!("calibrated: {measured:?}");
                    calibration = measured.clone().ok();
                    Done::Calibrated(measured)
                }
            };
            let _ = self.publish(bytemuck::Zeroable::zeroed());
            let _ = report.send(done);
        }
    }

    fn publish(&mut self, window: Window) -> anyhow::Result<()> {
        Ok(self.window.set(0, Plain(window), 0)?)
    }

    fn calibrate(&mut self) -> anyhow::Result<Calibration> {
        Calibration::measure(|binary, points, pid, handler| {
            self.publish(Window { pid, id: u32::MAX, recording: 1, interval_bytes: [u32::MAX; SIZE_OCTAVES] })?;
            self.gpu_prober.method.attach(binary, points, pid, handler)
        })
    }

    fn trace(&mut self, request: &WindowRequest, calibration: &Calibration) -> Result<WindowOutcome, WindowError> {
        let WindowRequest { process, probes, plan } = request;
        calibration.allows_return_probes(process)?;
        self.last_id += 1;
        let pid = process.pid();
        let window = Window { pid, id: self.last_id, recording: 1, interval_bytes: plan.interval_bytes };
        let only_frees = Window { recording: 0, ..window };
        self.publish(window)?;
        let (before, opened) = (self.counters.total(), clock::now());
        let stall_before = calibration.stall(&before);
        let attach = |wanted: fn(&Point) -> bool, handler| {
            let points: Vec<_> = probes.points.iter().copied().filter(wanted).collect();
            let links = self.gpu_prober.method.attach(&probes.library, &points, pid, handler);
            // The pid could have passed to another process just before.
            if process.is_alive() { Ok(links?) } else { Err(WindowError::Ended) }
        };
        // Frees first, so that no recorded block can die unseen.
        let following = attach(Point::frees, Handler::MallocCall)?;
        let mut recording = attach(Point::allocates, Handler::MallocReturn)?;
        recording.extend(attach(|point| !point.frees(), Handler::MallocCall)?);

        let (recorded_until, recording_stall, closed) = std::thread::scope(|scope| {
            self.wait(&plan.record, calibration);
            let (recorded_until, recording_stall) = (clock::now(), self.stall(calibration) - stall_before);
            let _ = self.publish(only_frees);
            close_in(scope, recording);
            self.wait(&plan.follow, calibration);
            let closed = clock::now();
            close_in(scope, following);
            (recorded_until, recording_stall, closed)
        });
        let mut outcome = WindowOutcome {
            pid,
            opened,
            recorded_until,
            closed,
            recording_stall,
            stall: self.stall(calibration) - stall_before,
            allocations: self.counters.total().allocations,
        };
        outcome.allocations.iter_mut().zip(before.allocations).for_each(|(count, earlier)| *count -= earlier);
        if !self.gpu_prober.method.closes_at_once() {
            // Traps whose program is already gone are not counted: assume that they cost as much.
            let share = recording_stall / (recorded_until - opened);
            outcome.stall = outcome.stall.max(share.min(1.0) * (clock::now() - opened));
        }
        Ok(outcome)
    }

    /// Of all windows so far.
    fn stall(&self, calibration: &Calibration) -> Seconds {
        calibration.stall(&self.counters.total())
    }

    fn wait(&self, phase: &Phase, calibration: &Calibration) {
        let stall = || self.stall(calibration);
        let (deadline, allowance) = (clock::now() + phase.max_seconds, stall() + phase.allowance);
        while clock::now() < deadline && stall() < allowance && !self.hurry.load(Ordering::Relaxed) {
            std::thread::sleep(POLL);
        }
    }
}
