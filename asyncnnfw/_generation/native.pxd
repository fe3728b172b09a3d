# Declarations of csrc/generation.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.atomic cimport atomic
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from asyncnnfw._native cimport DType, Runner, raise_native_error
from asyncnnfw._runtime.scheduler cimport DeviceStats, Limits, Request


cdef extern from "generation/scheduler.h" namespace "asyncnnfw::generation" nogil:
    cdef enum class Role:
        ids, mask, positions, has_past, one, past

    cdef enum class Sharing:
        none, equal_lengths, padded_left, padded_right

    cdef cppclass Input:
        Role role
        DType dtype
        int rank

    cdef cppclass CacheTensor:
        DType dtype
        int64_t heads, size

    cdef cppclass Layout:
        vector[Input] inputs
        vector[CacheTensor] cache

    cdef cppclass Method:
        Sharing sharing
        bool in_place, pieces, filler, retraces

    cdef cppclass Row "asyncnnfw::generation::Decoder::Row":
        int slot
        vector[int32_t] tokens

    cdef cppclass Logits "std::span<const float>":
        const float* data()
        size_t size()

    cdef cppclass Cache:
        void set_held(int, int64_t)

    cdef cppclass Decoder:
        Decoder(unique_ptr[Runner], Layout, int, int64_t) except +
        void step(const vector[Row]&) except +raise_native_error
        Logits logits(size_t)
        void release(int)
        void use_threads(int)
        Method method
        Cache cache

    cdef cppclass Adjustments:
        double repetition_penalty, presence_penalty, frequency_penalty
        vector[pair[int32_t, float]] bias

    cdef cppclass Constraint:
        pass

    cdef cppclass Token:
        int32_t id
        vector[pair[int32_t, float]] logprobs

    cdef cppclass Sampling:
        double temperature, top_p
        int64_t top_k
        uint64_t seed

    cdef enum class Finish:
        none, stop, length

    cdef cppclass Stream(Request):
        vector[int32_t] tokens
        int64_t max_tokens
        Adjustments adjustments
        unique_ptr[Constraint] constraint
        Sampling sampling
        int top_logprobs
        bool ignore_eos
        vector[int32_t] stop_tokens
        string cache_key
        atomic[int64_t] reused
        Finish finish
        optional[int32_t] end_token
        optional[double] first_token_seconds
        double total_seconds

    cdef cppclass Config:
        unique_ptr[Decoder] decoder
        vector[int32_t] end_tokens
        size_t max_streams, reuse_bytes
        Limits limits
        int threads
        bool share_cpus

    cdef cppclass Counts:
        uint64_t failed, expired, cancelled, rejected, queued, running
        uint64_t prompt_tokens, reused_tokens, generated_tokens, held_tokens, reuse_bytes, crashes
        DeviceStats work

    cdef enum class SubmitResult "asyncnnfw::generation::Scheduler::SubmitResult":
        accepted, full, closed

    cdef enum class Ending "asyncnnfw::generation::Scheduler::Ending":
        cancelled, expired, stopped

    cdef cppclass Reading "asyncnnfw::generation::Scheduler::Reading":
        optional[Token] token
        bool is_last

    cdef cppclass Scheduler:
        @staticmethod
        shared_ptr[Scheduler] start(Config&) except +raise_native_error
        SubmitResult submit(const shared_ptr[Stream]&, double) except +
        void acknowledge(Stream&) except +
        Reading read(Stream&) except +
        void withdraw(Stream&, Ending) except +
        void close(bool) except +
        void join() except +
        Counts counts() except +


cdef extern from "generation/grammar.h" namespace "asyncnnfw::generation" nogil:
    cdef cppclass Vocabulary:
        Vocabulary(string, vector[string], vector[uint32_t]) except +raise_native_error
        unique_ptr[Constraint] constrain(string) except +raise_native_error
