/*
 * The whole C API, and three RAII classes for C++17: an owner destroys its object, a pin unpins,
 * and a ref puts its reference. None of them allocates or throws.
 */
#ifndef IBAL_IBAL_HPP
#define IBAL_IBAL_HPP

#include <type_traits>
#include <utility>

#include <ibal/ibal.h>

namespace ibal
{

/*
 * Destroys its object, which is harmless if that is already closing or gone. Handle is ibal_obj_t
 * or a type such as ibal_qp_t. Only an owner<ibal_t> waits: it calls ibal_close().
 */
template <class Handle> class owner
{
public:
	owner() noexcept = default;

	explicit owner(Handle handle) noexcept : handle_(handle)
	{
	}

	owner(owner &&other) noexcept : handle_(other.release())
	{
	}

	~owner()
	{
		reset();
	}

	owner &operator=(owner &&other) noexcept
	{
		reset(other.release());
		return *this;
	}

	Handle get() const noexcept
	{
		return handle_;
	}

	ibal_obj_t obj() const noexcept
	{
		return obj_of(handle_);
	}

	explicit operator bool() const noexcept
	{
		return obj() != 0;
	}

	/*
	 * Destroys the current object, and returns the address for a creating call to store a new
	 * one.
	 */
	Handle *out() noexcept
	{
		reset();
		return &handle_;
	}

	/* Gives the object up without destroying it. */
	Handle release() noexcept
	{
		return std::exchange(handle_, Handle());
	}

	void reset(Handle next = Handle()) noexcept
	{
		const Handle old = std::exchange(handle_, next);

		if (!obj_of(old))
			return;
		if constexpr (std::is_same_v<Handle, ibal_t>) {
			/* ibal_close() fails in a callback or under a pin; then just destroy. */
			if (ibal_close(old, -1) == 0)
				return;
		}
		ibal_destroy(obj_of(old));
	}

private:
	static ibal_obj_t obj_of(Handle handle) noexcept
	{
		if constexpr (std::is_same_v<Handle, ibal_obj_t>)
			return handle;
		else
			return handle.obj;
	}

	Handle handle_ = Handle();
};

/* ibal_pin() until the end of the scope. A pin belongs to its thread, so it cannot be moved. */
template <class Context = void> class pin
{
public:
	explicit pin(ibal_obj_t obj) noexcept : obj_(ibal_pin(obj, &context_) ? 0 : obj)
	{
	}

	pin(const pin &) = delete;
	pin &operator=(const pin &) = delete;

	~pin()
	{
		if (obj_)
			ibal_unpin(obj_);
	}

	/* False if the pin was refused, as it is once the object is closing. */
	explicit operator bool() const noexcept
	{
		return obj_ != 0;
	}

	Context *get() const noexcept
	{
		return static_cast<Context *>(context_);
	}

	Context *operator->() const noexcept
	{
		return get();
	}

private:
	void *context_ = nullptr;
	ibal_obj_t obj_;
};

/* ibal_tryget() until it is reset or destroyed, on any thread. */
template <class Context = void> class ref
{
public:
	ref() noexcept = default;

	explicit ref(ibal_obj_t obj) noexcept : obj_(ibal_tryget(obj, &context_) ? 0 : obj)
	{
	}

	ref(ref &&other) noexcept
	{
		swap(other);
	}

	~ref()
	{
		reset();
	}

	ref &operator=(ref &&other) noexcept
	{
		ref(std::move(other)).swap(*this);
		return *this;
	}

	/* False if the reference was refused, as it is once the object is closing. */
	explicit operator bool() const noexcept
	{
		return obj_ != 0;
	}

	Context *get() const noexcept
	{
		return static_cast<Context *>(context_);
	}

	Context *operator->() const noexcept
	{
		return get();
	}

	void reset() noexcept
	{
		/*
		 * Put last: this ref may be a member of the context, which can be freed after the
		 * put.
		 */
		const ibal_obj_t held = std::exchange(obj_, 0);

		context_ = nullptr;
		if (held)
			ibal_put(held);
	}

private:
	void swap(ref &other) noexcept
	{
		std::swap(context_, other.context_);
		std::swap(obj_, other.obj_);
	}

	void *context_ = nullptr;
	ibal_obj_t obj_ = 0;
};

} // namespace ibal

#endif
