use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, ptr};

use crate::error::{c_string, check, signed};
use crate::handle::Handle;
use crate::{Error, Event, Reply, Request, RequestId, Result, ffi};

/// Named as the command's flags. `None` leaves a choice to the engine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// "auto", "cpu" or "cuda".
    pub device: Option<String>,
    /// "auto", "bfloat16", "float16" or "float32".
    pub dtype: Option<String>,
    /// "none", "fp8", "int8" or "int4". Weights that are stored quantized need none.
    pub quantization: Option<String>,
    /// "auto" or "fp8".
    pub kv_cache_dtype: Option<String>,
    pub threads: Option<u32>,
    pub max_model_len: Option<u32>,
    pub max_num_seqs: Option<u32>,
    pub max_num_batched_tokens: Option<u32>,
    pub kv_cache_tokens: Option<u64>,
    pub gpu_memory_utilization: Option<f64>,
    pub disable_prefix_caching: bool,
    pub tensor_parallel_size: Option<u32>,
    pub pipeline_parallel_size: Option<u32>,
    pub data_parallel_size: Option<u32>,
    pub enable_expert_parallel: bool,
    /// "none", "ngram", "draft", "eagle3" or "mtp".
    pub speculate: Option<String>,
    /// A folder or a Hugging Face id.
    pub speculative_model: Option<String>,
    pub num_speculative_tokens: Option<u32>,
    /// A GPU loads adapters only with this, or one of the next two.
    pub enable_lora: bool,
    pub max_loras: Option<u32>,
    pub max_lora_rank: Option<u32>,
    pub host_cache_gb: Option<f64>,
    pub enable_sleep_mode: bool,
    /// Seconds without a request until it sleeps by itself.
    pub idle_sleep: Option<f64>,
    /// Needs only config.json.
    pub random_weights: bool,
}

/// What the options came to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The config's `model_type`.
    pub family: String,
    pub device: String,
    pub dtype: String,
    /// Asked for, or stored.
    pub quantization: String,
    /// The same as `dtype`, or "float8_e4m3fn".
    pub kv_cache_dtype: String,
    pub vocabulary_size: u32,
    pub max_model_len: u32,
    pub max_num_seqs: u32,
    pub max_num_batched_tokens: u32,
    pub kv_cache_tokens: u64,
    pub has_tokenizer: bool,
    pub has_chat_template: bool,
    pub end_tokens: Vec<u32>,
}

/// As of the latest step. Those from `steps` on count up from the opening.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stats {
    pub waiting_requests: u64,
    pub running_requests: u64,
    /// The KV cache is made of pages of so many tokens.
    pub page_tokens: u64,
    /// By requests. Those kept only for prefix reuse do not count.
    pub pages_in_use: u64,
    pub total_pages: u64,
    pub steps: u64,
    pub preemptions: u64,
    pub prompt_tokens: u64,
    /// Of the prompts', looked up in the prefix cache.
    pub queried_tokens: u64,
    /// Of those, found.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
}

/// A model that runs on threads of its own. It closes with its last clone and [`Reply`].
#[derive(Clone)]
pub struct Engine(Arc<Running>);

struct Running {
    handle: Arc<Handle>,
    dispatcher: Option<JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.handle.shutdown();
        // The dispatcher itself gets here if a waker or a masker held the last clone.
        if let Some(dispatcher) = self.dispatcher.take()
            && dispatcher.thread().id() != thread::current().id()
        {
            dispatcher.join().ok();
        }
    }
}

impl Engine {
    /// Loads `model`, a folder or a Hugging Face id.
    pub fn open(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let model = c_string("model", model.as_ref().as_os_str().as_bytes())?;
        let device = c_string("device", options.device.as_deref().unwrap_or("auto"))?;
        let dtype = c_string("dtype", options.dtype.as_deref().unwrap_or("auto"))?;
        let name = |field, given: &Option<String>| {
            given.as_deref().map(|it| c_string(field, it)).transpose()
        };
        let quantization = name("quantization", &options.quantization)?;
        let kv_cache_dtype = name("kv_cache_dtype", &options.kv_cache_dtype)?;
        let speculate = name("speculate", &options.speculate)?;
        let speculative_model = name("speculative_model", &options.speculative_model)?;
        let options = ffi::warploom_engine_options {
            struct_size: size_of::<ffi::warploom_engine_options>(),
            device: device.as_ptr(),
            dtype: dtype.as_ptr(),
            quantization: quantization.as_deref().map_or(ptr::null(), CStr::as_ptr),
            kv_cache_dtype: kv_cache_dtype.as_deref().map_or(ptr::null(), CStr::as_ptr),
            threads: signed("threads", options.threads, 0)?,
            max_model_len: signed("max_model_len", options.max_model_len, 0)?,
            max_num_seqs: signed("max_num_seqs", options.max_num_seqs, 0)?,
            max_num_batched_tokens: signed(
                "max_num_batched_tokens",
                options.max_num_batched_tokens,
                0,
            )?,
            kv_cache_tokens: signed("kv_cache_tokens", options.kv_cache_tokens, 0)?,
            gpu_memory_utilization: options.gpu_memory_utilization.unwrap_or(0.0),
            disable_prefix_caching: options.disable_prefix_caching,
            tensor_parallel_size: signed("tensor_parallel_size", options.tensor_parallel_size, 0)?,
            pipeline_parallel_size: signed(
                "pipeline_parallel_size",
                options.pipeline_parallel_size,
                0,
            )?,
            data_parallel_size: signed("data_parallel_size", options.data_parallel_size, 0)?,
            enable_expert_parallel: options.enable_expert_parallel,
            speculate: speculate.as_deref().map_or(ptr::null(), CStr::as_ptr),
            num_speculative_tokens: signed(
                "num_speculative_tokens",
                options.num_speculative_tokens,
                0,
            )?,
            speculative_model: speculative_model
                .as_deref()
                .map_or(ptr::null(), CStr::as_ptr),
            enable_lora: options.enable_lora,
            max_loras: signed("max_loras", options.max_loras, 0)?,
            max_lora_rank: signed("max_lora_rank", options.max_lora_rank, 0)?,
            host_cache_gb: options.host_cache_gb.unwrap_or_default(),
            idle_sleep: options.idle_sleep.unwrap_or_default(),
            enable_sleep_mode: options.enable_sleep_mode,
            random_weights: options.random_weights,
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the strings outlive the call, and success gives an engine.
        let handle = Arc::new(unsafe {
            check(ffi::warploom_engine_open(
                model.as_ptr(),
                &options,
                &mut raw,
            ))?;
            Handle::new(raw)
        });
        let shared = handle.clone();
        let dispatcher = thread::Builder::new()
            .name("warploom-events".into())
            .spawn(move || shared.dispatch())
            .map_err(|error| Error::internal(format!("cannot start a thread: {error}")))?;
        Ok(Self(Arc::new(Running {
            handle,
            dispatcher: Some(dispatcher),
        })))
    }

    /// Queues a request whose events only the [`Reply`] gets. The prompt is tokenized, and a format
    /// compiled, on the calling thread.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        let inbox = Arc::default();
        let id = self.0.handle.submit(request, &inbox)?;
        Ok(Reply::new(self.clone(), id, inbox))
    }

    /// Queues a request whose events, with exactly one final one, come from [`Self::pull`].
    pub fn submit(&self, request: &Request) -> Result<RequestId> {
        self.0.handle.submit(request, &self.0.handle.pulled)
    }

    /// The oldest event of any submitted request, or `None` at the timeout. `Duration::ZERO` never
    /// blocks, and `Duration::MAX` has no limit. After a shutdown's last event, it fails.
    pub fn pull(&self, timeout: Duration) -> Result<Option<Event>> {
        self.0.handle.pulled.wait(timeout).transpose()
    }

    /// How many events can be pulled now.
    pub fn ready_count(&self) -> usize {
        self.0.handle.pulled.len()
    }

    /// The final event follows soon. Harmless for a request that has ended.
    pub fn cancel(&self, id: RequestId) {
        // SAFETY: the engine is open.
        unsafe { ffi::warploom_cancel(self.raw(), id) }
    }

    /// Refuses further requests and cancels the unfinished. This releases threads that wait.
    pub fn shutdown(&self) {
        self.0.handle.shutdown();
    }

    pub fn info(&self) -> Result<Info> {
        let mut raw = ffi::warploom_engine_info::default();
        raw.struct_size = size_of_val(&raw);
        // SAFETY: the pointers live as long as the engine.
        unsafe {
            check(ffi::warploom_engine_get_info(self.raw(), &mut raw))?;
            Ok(Info {
                family: ffi::string(raw.family),
                device: ffi::string(raw.device),
                dtype: ffi::string(raw.dtype),
                quantization: ffi::string(raw.quantization),
                kv_cache_dtype: ffi::string(raw.kv_cache_dtype),
                vocabulary_size: raw.vocabulary_size,
                max_model_len: raw.max_model_len,
                max_num_seqs: raw.max_num_seqs,
                max_num_batched_tokens: raw.max_num_batched_tokens,
                kv_cache_tokens: raw.kv_cache_tokens,
                has_tokenizer: raw.has_tokenizer,
                has_chat_template: raw.has_chat_template,
                end_tokens: ffi::slice(raw.end_tokens, raw.end_token_count).to_vec(),
            })
        }
    }

    /// Fails if the engine has failed, so it is also the health check.
    pub fn stats(&self) -> Result<Stats> {
        let mut raw = ffi::warploom_stats::default();
        raw.struct_size = size_of_val(&raw);
        // SAFETY: `raw` has that size.
        unsafe { check(ffi::warploom_engine_get_stats(self.raw(), &mut raw))? };
        Ok(Stats {
            waiting_requests: raw.waiting_requests,
            running_requests: raw.running_requests,
            page_tokens: raw.page_tokens,
            pages_in_use: raw.pages_in_use,
            total_pages: raw.total_pages,
            steps: raw.steps,
            preemptions: raw.preemptions,
            prompt_tokens: raw.prompt_tokens,
            queried_tokens: raw.queried_tokens,
            cached_tokens: raw.cached_tokens,
            generated_tokens: raw.generated_tokens,
        })
    }

    pub fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let (mut tokens, mut count) = (ptr::null_mut(), 0);
        // SAFETY: the result is copied before it is freed.
        unsafe {
            check(ffi::warploom_tokenize(
                self.raw(),
                text.as_ptr(),
                text.len(),
                add_special_tokens,
                &mut tokens,
                &mut count,
            ))?;
            let copy = ffi::slice(tokens, count).to_vec();
            ffi::warploom_free(tokens.cast());
            Ok(copy)
        }
    }

    pub fn detokenize(&self, tokens: &[u32], keep_special_tokens: bool) -> Result<String> {
        let (mut text, mut size) = (ptr::null_mut(), 0);
        // SAFETY: the result is copied before it is freed.
        unsafe {
            check(ffi::warploom_detokenize(
                self.raw(),
                tokens.as_ptr(),
                tokens.len(),
                keep_special_tokens,
                &mut text,
                &mut size,
            ))?;
            let copy = String::from_utf8_lossy(ffi::slice(text, size)).into_owned();
            ffi::warploom_free(text.cast());
            Ok(copy)
        }
    }

    pub(crate) fn raw(&self) -> *mut ffi::warploom_engine {
        self.0.handle.raw
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Engine").field(&self.raw()).finish()
    }
}
