//! The part of warploom.h that the crate uses. The header has the contracts.
#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_void};

/// Declares constants and structs, and a test that has the C compiler compare them with the header.
macro_rules! mirror {
    ($(const $constant:ident = $value:literal;)*
     $(struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(pub const $constant: i32 = $value;)*
        $(
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: numbers, raw pointers and optional functions may all be zero.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[test]
        fn declarations_match_the_header() {
            let mut facts = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let name = stringify!($name);
                facts.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                $(
                    let field = stringify!($field);
                    let offset = std::mem::offset_of!($name, $field);
                    facts.push(format!("offsetof({name}, {field}) == {offset}"));
                    facts.push(format!("sizeof((({name}*)0)->{field}) == {}", size_of::<$type>()));
                )*
            )*
            assert_true_in_c(&facts);
        }
    };
}

#[cfg(test)]
fn assert_true_in_c(facts: &[String]) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let include = option_env!("WARPLOOM_INCLUDE_DIR").unwrap_or_default();
    let mut compiler = Command::new("cc")
        .args([
            "-fsyntax-only",
            "-I",
            include,
            "-include",
            "warploom/warploom.h",
            "-xc",
            "-",
        ])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    for fact in facts {
        writeln!(
            compiler.stdin.as_ref().unwrap(),
            "_Static_assert({fact}, {fact:?});"
        )
        .unwrap();
    }
    assert!(compiler.wait().unwrap().success());
}

pub type warploom_engine = c_void;
pub type warploom_error = c_void;
type Failure = *mut warploom_error;
type LogFn = unsafe extern "C" fn(*mut c_void, i32, *const c_char);
type MaskFn = unsafe extern "C" fn(*mut c_void, *const u32, usize, *mut u32, usize) -> bool;

// Tokens are u32 here. One above i32::MAX is negative to the engine, which refuses it.
mirror! {
    const WARPLOOM_ERROR_INVALID_ARGUMENT = 1;
    const WARPLOOM_ERROR_SHUT_DOWN = 3;
    const WARPLOOM_ERROR_OUT_OF_MEMORY = 4;
    const WARPLOOM_ERROR_UNAVAILABLE = 6;
    const WARPLOOM_MEMORY_WEIGHTS = 1;
    const WARPLOOM_MEMORY_KV_CACHE = 2;
    const WARPLOOM_LOG_INFO = 1;
    const WARPLOOM_LOG_WARNING = 2;
    const WARPLOOM_LOG_ERROR = 3;
    const WARPLOOM_FORMAT_TEXT = 0;
    const WARPLOOM_FORMAT_JSON_OBJECT = 1;
    const WARPLOOM_FORMAT_JSON_SCHEMA = 2;
    const WARPLOOM_FORMAT_REGEX = 3;
    const WARPLOOM_FORMAT_GRAMMAR = 4;
    const WARPLOOM_FINISH_NONE = 0;
    const WARPLOOM_FINISH_STOP = 1;
    const WARPLOOM_FINISH_LENGTH = 2;
    const WARPLOOM_FINISH_TOOL_CALLS = 3;
    const WARPLOOM_FINISH_CANCELLED = 4;
    const WARPLOOM_FINISH_DEADLINE = 5;
    const WARPLOOM_FINISH_ERROR = 6;

    struct warploom_engine_options {
        struct_size: usize,
        device: *const c_char,
        dtype: *const c_char,
        threads: i32,
        max_model_len: i32,
        max_num_seqs: i32,
        max_num_batched_tokens: i32,
        kv_cache_tokens: i64,
        gpu_memory_utilization: f64,
        disable_prefix_caching: bool,
        random_weights: bool,
        download: *const c_void,
        download_user_data: *mut c_void,
        notify: *const c_void,
        notify_user_data: *mut c_void,
        quantization: *const c_char,
        kv_cache_dtype: *const c_char,
        enable_expert_parallel: bool,
        tensor_parallel_size: i32,
        pipeline_parallel_size: i32,
        data_parallel_size: i32,
        speculate: *const c_char,
        num_speculative_tokens: i32,
        host_cache_gb: f64,
        idle_sleep: f64,
        enable_sleep_mode: bool,
        enable_lora: bool,
        max_loras: i32,
        max_lora_rank: i32,
        speculative_model: *const c_char,
    }

    struct warploom_tensor {
        name: *const c_char,
        dtype: *const c_char,
        shape: *const u64,
        dimensions: usize,
        data: *const c_void,
        gpu: i32,
    }

    struct warploom_update {
        struct_size: usize,
        folder: *const c_char,
        tensors: *const warploom_tensor,
        tensor_count: usize,
        version: *const c_char,
        more_follow: bool,
        cancel: bool,
    }

    struct warploom_engine_info {
        struct_size: usize,
        family: *const c_char,
        device: *const c_char,
        dtype: *const c_char,
        vocabulary_size: u32,
        max_model_len: u32,
        max_num_seqs: u32,
        max_num_batched_tokens: u32,
        kv_cache_tokens: u64,
        has_tokenizer: bool,
        has_chat_template: bool,
        end_tokens: *const u32,
        end_token_count: usize,
        quantization: *const c_char,
        kv_cache_dtype: *const c_char,
    }

    struct warploom_stats {
        struct_size: usize,
        waiting_requests: u64,
        running_requests: u64,
        page_tokens: u64,
        pages_in_use: u64,
        total_pages: u64,
        steps: u64,
        preemptions: u64,
        prompt_tokens: u64,
        queried_tokens: u64,
        cached_tokens: u64,
        generated_tokens: u64,
    }

    struct warploom_logit_bias {
        token: u32,
        bias: f32,
    }

    struct warploom_request {
        struct_size: usize,
        text: *const c_char,
        text_size: usize,
        chat_json: *const c_char,
        tokens: *const u32,
        token_count: usize,
        max_tokens: i32,
        min_tokens: i32,
        temperature: f32,
        top_k: i32,
        top_p: f32,
        min_p: f32,
        repetition_penalty: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
        logprobs: i32,
        prompt_logprobs: bool,
        ignore_eos: bool,
        keep_stop: bool,
        keep_special_tokens: bool,
        stream: bool,
        has_seed: bool,
        seed: u64,
        stop_strings: *const *const c_char,
        stop_string_count: usize,
        stop_tokens: *const u32,
        stop_token_count: usize,
        allowed_tokens: *const u32,
        allowed_token_count: usize,
        logit_bias: *const warploom_logit_bias,
        logit_bias_count: usize,
        format: i32,
        format_text: *const c_char,
        mask: Option<MaskFn>,
        mask_user_data: *mut c_void,
        cache_salt: *const c_char,
        priority: i64,
        deadline_ms: i64,
        user_data: *mut c_void,
        adapter: *const c_char,
    }

    struct warploom_token_logprob {
        token: u32,
        logprob: f32,
    }

    struct warploom_token_score {
        token: u32,
        logprob: f32,
        rank: u32,
        top: *const warploom_token_logprob,
        top_count: usize,
    }

    struct warploom_tool_call {
        index: u32,
        id: *const c_char,
        name: *const c_char,
        arguments: *const c_char,
    }

    struct warploom_event {
        struct_size: usize,
        request_id: u64,
        user_data: *mut c_void,
        finish_reason: i32,
        stop_token: i32,
        stop_string: *const c_char,
        error: *const warploom_error,
        tokens: *const u32,
        token_count: usize,
        scores: *const warploom_token_score,
        text: *const u8,
        text_size: usize,
        reasoning: *const u8,
        reasoning_size: usize,
        tool_calls: *const warploom_tool_call,
        tool_call_count: usize,
        prompt_tokens: *const u32,
        prompt_token_count: usize,
        prompt_scores: *const warploom_token_score,
        prompt_score_count: usize,
        total_prompt_tokens: u64,
        total_cached_tokens: u64,
        total_generated_tokens: u64,
        total_reasoning_tokens: u64,
        weight_version: *const c_char,
    }
}

pub const ANY_REQUEST: u64 = 0;
pub const FOREVER: i64 = -1;

unsafe extern "C" {
    pub fn warploom_error_code(error: *const warploom_error) -> i32;
    pub fn warploom_error_message(error: *const warploom_error) -> *const c_char;
    pub fn warploom_error_field(error: *const warploom_error) -> *const c_char;
    pub fn warploom_error_free(error: *mut warploom_error);
    pub fn warploom_set_log_callback(callback: Option<LogFn>, user_data: *mut c_void, least: i32);
    pub fn warploom_engine_open(
        model: *const c_char,
        options: *const warploom_engine_options,
        engine: *mut *mut warploom_engine,
    ) -> Failure;
    pub fn warploom_engine_shutdown(engine: *mut warploom_engine);
    pub fn warploom_engine_close(engine: *mut warploom_engine);
    pub fn warploom_engine_get_info(
        engine: *mut warploom_engine,
        info: *mut warploom_engine_info,
    ) -> Failure;
    pub fn warploom_engine_sleep(
        engine: *mut warploom_engine,
        level: i32,
        tags: i32,
        cancel: bool,
    ) -> Failure;
    pub fn warploom_engine_wake(engine: *mut warploom_engine, tags: i32) -> Failure;
    pub fn warploom_engine_get_sleeping(engine: *mut warploom_engine, tags: *mut i32) -> Failure;
    pub fn warploom_engine_update_weights(
        engine: *mut warploom_engine,
        update: *const warploom_update,
    ) -> Failure;
    pub fn warploom_engine_reset_prefix_cache(engine: *mut warploom_engine) -> Failure;
    pub fn warploom_engine_load_adapter(
        engine: *mut warploom_engine,
        name: *const c_char,
        folder: *const c_char,
    ) -> Failure;
    pub fn warploom_engine_unload_adapter(
        engine: *mut warploom_engine,
        name: *const c_char,
    ) -> Failure;
    pub fn warploom_engine_get_stats(
        engine: *mut warploom_engine,
        stats: *mut warploom_stats,
    ) -> Failure;
    pub fn warploom_tokenize(
        engine: *mut warploom_engine,
        text: *const u8,
        text_size: usize,
        add_special_tokens: bool,
        tokens: *mut *mut u32,
        token_count: *mut usize,
    ) -> Failure;
    pub fn warploom_detokenize(
        engine: *mut warploom_engine,
        tokens: *const u32,
        token_count: usize,
        keep_special_tokens: bool,
        text: *mut *mut u8,
        text_size: *mut usize,
    ) -> Failure;
    pub fn warploom_free(memory: *mut c_void);
    pub fn warploom_request_init(
        engine: *mut warploom_engine,
        request: *mut warploom_request,
        struct_size: usize,
    ) -> Failure;
    pub fn warploom_submit(
        engine: *mut warploom_engine,
        request: *const warploom_request,
        id: *mut u64,
    ) -> Failure;
    pub fn warploom_cancel(engine: *mut warploom_engine, id: u64);
    pub fn warploom_wait(
        engine: *mut warploom_engine,
        id: u64,
        timeout_ms: i64,
        event: *mut *mut warploom_event,
    ) -> Failure;
    pub fn warploom_event_free(event: *mut warploom_event);
}

/// # Safety
/// `items` is null, or points to `count` items that live for `'a`.
pub unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    if items.is_null() {
        &[]
    } else {
        unsafe { std::slice::from_raw_parts(items, count) }
    }
}

/// # Safety
/// `text` is null or ends with NUL.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new(); // An older library lacks the field.
    }
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}
